"""When cuDNN's workspace cannot be allocated, torch silently switches to another algorithm, and keeps it."""

from collections.abc import Iterable

import torch
from torch import nn

from observatory.compat.torch import Convolution
from observatory.core.findings import Finding, finding
from observatory.core.text import counted
from observatory.probes.allocator import AllocatorProbe

CHANGED = "cuDNN may have switched to a convolution algorithm that needs less workspace and rounds differently"


def silent_failures(allocator: AllocatorProbe | None, models: Iterable[nn.Module]) -> int:
    """Counts the failed allocations that raised no error, if the models have a convolution that could hide them."""
    if not (allocator and allocator.device.type == "cuda" and torch.backends.cudnn.enabled):
        return 0
    silent = allocator.unseen_refusals()
    layers = (layer for model in models for layer in model.modules())
    return silent if silent and any(isinstance(layer, Convolution) for layer in layers) else 0


def kernel_changed(refusals: int, step: int | None, wants_exact: bool) -> Finding:
    return finding(
        "kernel-changed",
        step,
        f"The device refused {counted(refusals, 'allocation')}, and no error was seen. Unless the script caught it, "
        f"{CHANGED}.",
        "The run continues. Its results are correct, but may not match a larger device bit for bit.",
        severity="warning" if wants_exact else None,
        refusals=refusals,
    )
