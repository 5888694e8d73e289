"""This rank's part of a tensor that is spread over the ranks."""

from typing import Any

import torch

from observatory.compat.deepspeed import zero3_numel, zero3_shard
from observatory.compat.torch import local_shard


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "placements")


def local_part(tensor: Any) -> torch.Tensor:
    """Of a DTensor or a ZeRO-3 parameter, this rank's shard. Any other tensor is returned as it is."""
    shard = zero3_shard(tensor)
    return local_shard(tensor) if shard is None else shard


def whole_size(tensor: torch.Tensor) -> int:
    """In elements, over all ranks."""
    return zero3_numel(tensor) or tensor.numel()
