"""The attributes that DeepSpeed's ZeRO-3 puts on a parameter. It empties the parameter itself."""

from typing import Any

import torch
import torch.distributed as dist


def zero3_shard(parameter: Any) -> torch.Tensor | None:
    """This rank's flat shard without its padding, which can hold anything. None if it is not a ZeRO-3 parameter."""
    if (shard := getattr(parameter, "ds_tensor", None)) is None:
        return None
    before = dist.get_rank(parameter.ds_process_group) * shard.ds_numel
    own: torch.Tensor = shard.reshape(-1)[: max(parameter.ds_numel - before, 0)]
    return own


def zero3_numel(parameter: object) -> int | None:
    """Its elements over all ranks."""
    return getattr(parameter, "ds_numel", None)
