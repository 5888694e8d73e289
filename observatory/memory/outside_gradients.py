"""Notices a replay that adds to a gradient outside the model. What that held before the step is not known."""

from collections.abc import Iterator
from typing import Any

import torch

from observatory.core.patching import Call


class OutsideGradients:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self.any_was_left = False  # by an attempt that failed

    def watching(self) -> Call:
        """A wrapper of the backward passes of one attempt."""
        self._seen: set[int] = set()
        return self._backward

    def _backward(self, call: Call, loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._seen.update(map(id, self._model.parameters()))  # under DDP each pass may have its own
        for leaf in _leaves_behind(loss):
            if id(leaf) not in self._seen:
                self._seen.add(id(leaf))
                self.any_was_left |= leaf.grad is not None and bool(leaf.grad.any())
        return call(loss, *args, **kwargs)


def _leaves_behind(loss: object) -> Iterator[torch.Tensor]:
    waiting, seen = [getattr(loss, "grad_fn", None)], set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [edge for edge, _ in node.next_functions]
        if not node.next_functions and isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
            yield leaf
