"""This rank's part of a tensor that is spread over the ranks."""

from typing import Any

import torch
import torch.distributed as dist


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "placements")


def own_part(tensor: Any) -> torch.Tensor:
    """ZeRO-3 empties a parameter, and keeps a flat shard beside it whose padding can hold anything."""
    part: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    if (shard := getattr(tensor, "ds_tensor", None)) is not None:
        before = dist.get_rank(tensor.ds_process_group) * shard.ds_numel
        part = shard.reshape(-1)[: max(tensor.ds_numel - before, 0)]
    return part


def whole_size(tensor: torch.Tensor) -> int:
    """In elements, over all ranks."""
    return getattr(tensor, "ds_numel", None) or tensor.numel()
