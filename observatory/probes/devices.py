"""Calls that differ between back ends."""

import torch

_METAL = "mps"


def is_metal(device: torch.device) -> bool:
    """Metal takes work from one thread only, and a tensor that is pinned for it can end up on the device."""
    return device.type == _METAL


def free_bytes(device: torch.device) -> int:
    """As the driver reports them."""
    if is_metal(device):
        return max(torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory(), 0)
    return torch.accelerator.get_memory_info(device)[0]


def with_index(named: torch.device | str | int) -> torch.device:
    device = torch.device(named)
    if device.index is None and device.type not in ("cpu", "meta"):
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device
