"""Notices a replay that adds to a gradient outside the model. What that held before the window is not known."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from observatory.core.patching import Call, Patches


class OutsideGradients:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._seen: set[int] = set()
        self.any_was_left = False  # by an attempt that failed

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._seen = set()
        with Patches() as patches:
            patches.hook(self._trainer.accelerator, "backward", self._backward)
            yield

    def _backward(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._seen.update(map(id, self._trainer.model.parameters()))  # under DDP each pass may have its own
        for leaf in _leaves_behind(args[0] if args else kwargs.get("loss")):
            if id(leaf) not in self._seen:
                self._seen.add(id(leaf))
                self.any_was_left |= leaf.grad is not None and bool(leaf.grad.any())
        return call(*args, **kwargs)


def _leaves_behind(loss: object) -> Iterator[torch.Tensor]:
    waiting, seen = [getattr(loss, "grad_fn", None)], set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [edge for edge, _ in node.next_functions]
        if not node.next_functions and isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
            yield leaf
