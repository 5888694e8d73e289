"""Moves a model's tensors between the host and the device, and keeps its Parameter objects."""

from collections.abc import Iterable

import torch
from torch import nn

from observatory.memory.remedies.inference_mode import outside_inference_mode

_OWN_USES = 2  # of a storage: by its tensor, and by the object that we ask through


@outside_inference_mode()
def put(weight: nn.Parameter, device: torch.device) -> None:
    if weight.device != device:
        data, gradient = weight.data.to(device), None if weight.grad is None else weight.grad.to(device)
        weight.grad = None
        weight.data = data
        weight.grad = gradient


@outside_inference_mode()
def put_buffers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        module._buffers.update({name: b.to(device) for name, b in module._buffers.items() if b is not None})


@outside_inference_mode()
def part_from_snapshots(weights: Iterable[nn.Parameter]) -> None:
    """Before a write. Whoever has called `cpu()` on what should be on the device takes the result for a copy."""
    for weight in weights:
        if weight.is_cpu and torch._C._storage_Use_Count(weight.untyped_storage()._cdata) > _OWN_USES:
            weight.data = weight.data.clone().pin_memory() if weight.is_pinned() else weight.data.clone()
