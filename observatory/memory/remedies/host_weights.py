"""Moves a model's tensors between the host and the device, and keeps its Parameter objects."""

from collections.abc import Iterable

import torch
from torch import nn

from observatory.compat.torch import buffer_table, shares_storage
from observatory.memory.remedies.inference_mode import outside_inference_mode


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
        buffers = buffer_table(module)
        buffers.update({name: buffer.to(device) for name, buffer in buffers.items() if buffer is not None})


@outside_inference_mode()
def unshare_storage(weights: Iterable[nn.Parameter]) -> None:
    """Before a write. `weight.cpu()` does not copy an offloaded weight, but the script that kept it expects a copy."""
    for weight in weights:
        if weight.is_cpu and shares_storage(weight):
            weight.data = weight.data.clone().pin_memory() if weight.is_pinned() else weight.data.clone()
