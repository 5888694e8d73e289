"""Makes the allocations of an optimizer step before it changes anything, so that a failure can be retried."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from observatory.compat.torch import has_foreach_kernels, init_state

_TWO_TEMPORARIES = (torch.optim.Adam, torch.optim.AdamW, torch.optim.NAdam, torch.optim.Adadelta)


def tensors_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (value for state in optimizer.state.values() for value in state.values() if isinstance(value, torch.Tensor))


def allocate_state(optimizer: Any) -> None:
    """Allocates all state now. Left alone, torch allocates a group's state after it has stepped the groups before."""
    if not type(optimizer).__module__.startswith("torch.optim.") or isinstance(optimizer, torch.optim.SGD):
        return
    complete = {weight for weight, state in optimizer.state.items() if state}
    try:
        init_state(optimizer)
    except BaseException:
        for weight in optimizer.state.keys() - complete:  # half a state would pass for a whole one
            del optimizer.state[weight]
        raise


def try_scratch(optimizer: Optimizer) -> None:
    """Allocates, and frees again, what an unfused step needs along the way. Never more, or one that fits would fail."""
    for group in optimizer.param_groups:
        weights = [weight for weight in group["params"] if weight.grad is not None and not weight.is_cpu]
        if not weights:
            continue
        needed = [w for w in weights if group.get("momentum") and "momentum_buffer" not in optimizer.state.get(w, ())]
        if not group.get("fused") and not isinstance(optimizer, torch.optim.SGD):
            by_default = has_foreach_kernels(weights[0].device)
            all_at_once = by_default if group.get("foreach") is None else group["foreach"]
            if all_at_once and "foreach" in group:
                needed += max(_by_dtype(weights), key=lambda alike: sum(weight.nbytes for weight in alike))
            else:
                _try_one_by_one(weights, 1 + isinstance(optimizer, _TWO_TEMPORARIES))
        scratch = [torch.empty_like(weight) for weight in needed]
        del scratch


def _by_dtype(weights: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    return [[weight for weight in weights if weight.dtype == kind] for kind in {weight.dtype for weight in weights}]


def _try_one_by_one(weights: list[torch.Tensor], temporaries: int) -> None:
    """A weight's last temporary, such as Adam's denominator, lives until the next weight's takes its name."""
    for weight in weights:
        _last = [torch.empty_like(weight) for _ in range(temporaries)][-1]
