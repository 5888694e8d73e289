"""When cuDNN's scratch memory is refused, torch takes another algorithm without a word, and keeps it."""

from collections.abc import Iterable

import torch
from torch import nn

from observatory.core.findings import Finding, finding
from observatory.core.text import counted
from observatory.probes.allocator import AllocatorProbe

CHANGED = "cuDNN, short of scratch memory, may have taken another convolution algorithm, which rounds otherwise"


def silent_refusals(allocator: AllocatorProbe | None, models: Iterable[nn.Module]) -> int:
    """Refused allocations that reached us as no error, where a convolution can have been what hid them."""
    if not (allocator and allocator.device.type == "cuda" and torch.backends.cudnn.enabled):
        return 0
    silent = allocator.unseen_refusals()
    layers = (layer for model in models for layer in model.modules())
    return silent if silent and any(isinstance(layer, nn.modules.conv._ConvNd) for layer in layers) else 0


def name_change(refusals: int, step: int | None, wants_exact: bool) -> Finding:
    return finding(
        "kernel-changed",
        step,
        f"The device refused {counted(refusals, 'allocation')}, and no error was seen. Unless the script caught it, "
        f"{CHANGED}.",
        "The work goes on. It is right, but need not match a larger device bit for bit.",
        severity="warning" if wants_exact else None,
        refusals=refusals,
    )
