"""Sees how a loss counts its labels, and makes its rows differ, during an experiment on it."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_GOLDEN = 0.618
_TILT = 8.0
_MOST_CLASSES = 1024  # a copy of a vocabulary's scores would take the room that the experiment needs


class CrossEntropyWatch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ignored: set[int] = set()
        self.class_weights: set[tuple[float, ...]] = set()  # those by which a mean is divided

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (functional.cross_entropy, functional.nll_loss):  # they pass on all but two arguments by name
            self.ignored.add(kwargs["ignore_index"])
            if kwargs["weight"] is not None and kwargs["reduction"] == "mean":
                self.class_weights.add(tuple(kwargs["weight"].tolist()))
            args = (_tilted(args[0]), *args[1:])
        return func(*args, **kwargs)


def _tilted(scores: torch.Tensor) -> torch.Tensor:
    """A new head gives all rows nearly one loss, which within 16-bit rounding fits any mean. So classes get offsets."""
    if scores.dim() < 2 or scores.shape[1] > _MOST_CLASSES:
        return scores
    offsets = torch.arange(scores.shape[1], device="cpu") * _GOLDEN % 1 * _TILT
    return scores - offsets.view(-1, *[1] * (scores.dim() - 2)).to(scores)
