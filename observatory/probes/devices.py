"""Calls that differ between back ends, or that would touch a device other than the one that is meant."""

import torch

_METAL = "mps"


def is_metal(device: torch.device) -> bool:
    """Metal takes work from one thread only, and a tensor that is pinned for it can end up on the device."""
    return device.type == _METAL


def empty_cache(device: torch.device) -> None:
    if is_metal(device):  # torch.accelerator's call raises there in torch 2.11 and 2.12
        torch.get_device_module(device).empty_cache()
        return
    with torch.accelerator.device_index(device.index):  # or CUDA creates a context on the current device
        torch.accelerator.empty_cache()


def free_bytes(device: torch.device) -> int:
    """As the driver reports them."""
    if is_metal(device):
        return max(torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory(), 0)
    return torch.accelerator.get_memory_info(device)[0]
