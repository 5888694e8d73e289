"""Cuts an optimizer's parameters into pages: groups of small weights, and slices of large ones."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

Group = dict[str, Any]
Page = Callable[[], contextlib.AbstractContextManager[Group]]

_PAGES = 32
_GRANULE = 1 << 14  # elements; slices end on whole SIMD vectors, since a kernel may round a remainder differently


class Pages:
    """Yields a context for each page, which gives a parameter group. Only an elementwise optimizer gets slices."""

    def __init__(self, optimizer: Any, is_elementwise: bool) -> None:
        self._optimizer, self._is_elementwise = optimizer, is_elementwise
        self._first_state: dict[str, torch.Tensor] = {}  # of the weight being sliced, until its last slice

    def __iter__(self) -> Iterator[Page]:
        groups = [(g, [w for w in g["params"] if w.grad is not None]) for g in self._optimizer.param_groups]
        limit = sum(weight.nbytes for _, weights in groups for weight in weights) // _PAGES
        for group, weights in groups:
            page: list[nn.Parameter] = []
            held = 0
            for weight in weights:
                length = max(limit // weight.itemsize // _GRANULE, 1) * _GRANULE
                if weight.numel() >= 2 * length and self._can_slice(weight):
                    for start in range(0, weight.numel(), length):
                        yield functools.partial(self._slice, group, weight, slice(start, start + length))
                    continue
                if page and held + weight.nbytes > limit:
                    yield _whole(group, page)
                    page, held = [], 0
                page.append(weight)
                held += weight.nbytes
            if page:
                yield _whole(group, page)

    def _can_slice(self, weight: nn.Parameter) -> bool:
        state = self._optimizer.state.get(weight, {})
        tensors: list[Any] = [weight, weight.grad, *filter(_is_full, state.values())]
        return self._is_elementwise and all(t.layout == torch.strided and t.is_contiguous() for t in tensors)

    @contextlib.contextmanager
    def _slice(self, group: Group, weight: nn.Parameter, span: slice) -> Iterator[Group]:
        """A Parameter that shares the weight's memory. Each slice starts from the same step count."""
        assert weight.grad is not None
        states, part = self._optimizer.state, nn.Parameter(weight.data.view(-1)[span])
        part.grad, state = weight.grad.view(-1)[span], states.get(weight, {})
        states[part] = {key: value.view(-1)[span] if _is_full(value) else _copy(value) for key, value in state.items()}
        try:
            yield group | {"params": [part]}
        finally:
            stepped = states.pop(part, {})
        for key, value in stepped.items():
            if _is_full(value) and not _is_full(state.get(key)):
                if key not in self._first_state:
                    self._first_state[key] = value.new_empty(weight.shape)
                self._first_state[key].view(-1)[span] = value
        if span.stop >= weight.numel() and stepped:
            states[weight] = (
                stepped | {key: value for key, value in state.items() if _is_full(value)} | self._first_state
            )
            self._first_state = {}


def _whole(group: Group, weights: list[nn.Parameter]) -> Page:
    return lambda: contextlib.nullcontext(group | {"params": weights})


def _is_full(value: object) -> bool:
    """Whether it has an element for each of the weight's."""
    return isinstance(value, torch.Tensor) and value.dim() > 0


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
