"""Sees how a cross-entropy loss counts its labels, while `splitting` finds out how to weigh the parts of a batch."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_GOLDEN = 0.618  # its multiples spread evenly over [0, 1)
_LARGEST_OFFSET = 8.0
_MOST_CLASSES = 1024  # a copy of a vocabulary's logits would take the room that the experiment needs


class CrossEntropyWatch(TorchFunctionMode):
    """Notes each call's `ignore_index` and class weights, and offsets its logits so that the rows' losses differ."""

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
            args = (_with_class_offsets(args[0]), *args[1:])
        return func(*args, **kwargs)


def _with_class_offsets(logits: torch.Tensor) -> torch.Tensor:
    """An untrained head gives all rows nearly the same loss, which within 16-bit rounding would fit any weighing."""
    if logits.dim() < 2 or logits.shape[1] > _MOST_CLASSES:
        return logits
    offsets = torch.arange(logits.shape[1], device="cpu") * _GOLDEN % 1 * _LARGEST_OFFSET
    return logits - offsets.view(-1, *[1] * (logits.dim() - 2)).to(logits)
