"""Clips and all-reduces gradients of which some are offloaded. Sums run on the device, so they round as usual."""

import torch
import torch.distributed as dist
from torch import nn

from observatory.compat.torch import foreach_norm, foreach_order


def clip(weights: list[torch.Tensor], max_norm: float, norm_type: float, device: torch.device) -> torch.Tensor:
    total = get_total_norm([weight.grad for weight in weights if weight.grad is not None], norm_type, device)
    torch.nn.utils.clip_grads_with_norm_(weights, max_norm, total)
    return total


def get_total_norm(gradients: list[torch.Tensor], norm_type: float, device: torch.device) -> torch.Tensor:
    """Adds the norms up in torch's own order, which is by dtype."""
    if not gradients:
        return torch.zeros((), device=device)
    order = foreach_order([torch.empty(0, dtype=gradient.dtype, device=device) for gradient in gradients])
    norms = [foreach_norm([gradients[index].to(device)], norm_type)[0] for index in order]
    total: torch.Tensor = torch.linalg.vector_norm(torch.stack(norms), norm_type)
    return total


def broadcast(model: nn.Module, device: torch.device) -> None:
    """Copies rank 0's weights and buffers to all ranks. DDP would, but it cannot wrap an offloaded model."""
    for tensor in (*model.parameters(), *model.buffers()):
        copy = tensor.data.to(device)
        dist.broadcast(copy, 0)
        tensor.data.copy_(copy)


def average(weights: list[nn.Parameter], device: torch.device) -> None:
    """One tensor at a time, since the device has no room for buckets. A weight that no rank used keeps no gradient."""
    used = torch.tensor([weight.grad is not None for weight in weights], dtype=torch.int32, device=device)
    dist.all_reduce(used)
    for weight, count in zip(weights, used.tolist(), strict=True):
        if count:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            share = weight.grad.to(device).div_(dist.get_world_size())
            dist.all_reduce(share)
            weight.grad.copy_(share)
