"""Stands in for logits on their way into a cross-entropy, so that their casts and copies are never made whole."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from observatory.compat.torch import pytree, without_subclass_overrides

_SLICES = 32
_ALIGNED = 16  # logits. A GPU's softmax sums a row in an order that depends on the alignment of its address.
_DESCRIBING = (Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point)
_DESCRIPTIONS = (Tensor.shape, Tensor.dtype, Tensor.device, Tensor.ndim)


class Rows:
    """The rows of logits that a cross-entropy takes, in slices. It repeats the autocast under which it was made."""

    def __init__(self, numbers: Tensor | None, labels: Tensor, classes: int, dtype: torch.dtype, ignored: int) -> None:
        """`numbers` is None for all rows."""
        self._numbers, self._labels, self._dtype, self._ignored = numbers, labels, dtype, ignored
        unit = _ALIGNED // math.gcd(classes, _ALIGNED)
        self._step, kind = -(-len(labels) // (_SLICES * unit)) * unit, labels.device.type
        self.autocast: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        if torch.is_autocast_enabled(kind):
            self.autocast = functools.partial(torch.autocast, kind, torch.get_autocast_dtype(kind))

    def __iter__(self) -> Iterator[tuple[slice, slice | Tensor]]:
        """Each slice of the labels, and what selects its rows."""
        step = self._step
        for part in (slice(start, start + step) for start in range(0, len(self._labels), step)):
            yield part, part if self._numbers is None else self._numbers[part]

    def zero_the_others(self, gradient: Tensor) -> None:
        if self._numbers is not None:
            is_other = gradient.new_ones(len(gradient), dtype=torch.bool).index_fill_(0, self._numbers, False)
            gradient.masked_fill_(is_other[:, None], 0)

    def losses(self, logits: Tensor, part: slice) -> Tensor:
        with self.autocast():
            cast = logits.to(self._dtype)
            return functional.cross_entropy(cast, self._labels[part], ignore_index=self._ignored, reduction="none")


class Source(Protocol):
    def whole(self) -> Tensor:
        """The logits, a row for each token."""

    def losses(self, rows: Rows) -> Tensor: ...


class LazyLogits(Tensor):
    """Follows casts, views and slices of rows. Whatever else reads it gets the real tensor."""

    source: Source
    numbers: Tensor  # of the source's rows, in this tensor's shape but for the last dimension
    total: int  # of those rows

    @staticmethod
    def of(source: Source, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> "LazyLogits":
        numbers = torch.arange(torch.Size(shape[:-1]).numel(), device=device).view(shape[:-1])
        return _made(source, numbers, numbers.numel(), shape[-1], dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        with without_subclass_overrides():
            if func in _DESCRIBING or any(getattr(func, "__self__", None) is each for each in _DESCRIPTIONS):
                return func(*args, **kwargs)
            if isinstance(first, cls) and (result := first.follow(func, args[1:], kwargs)) is not None:
                return result
            args, kwargs = pytree.tree_map_only(cls, cls.formed, (args, kwargs))
        return func(*args, **kwargs)

    def formed(self) -> Tensor:
        whole = self.source.whole()
        return (whole.view(self.shape) if self.numbers.numel() == self.total else whole[self.numbers]).to(self.dtype)

    def follow(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        numbers, dtype, name = self.numbers, self.dtype, getattr(func, "__name__", "")
        if name == "cross_entropy":
            return self._cross_entropy(*args, **kwargs)
        if kwargs:
            return None
        if name == "float":
            dtype = torch.float32
        elif name in ("view", "reshape") and len(args) == 2 and args[1] == self.shape[-1]:
            numbers = numbers.reshape(args[0])
        elif name == "__getitem__" and _keeps_whole_rows(args[0]):
            numbers = numbers[args[0][:-1]]
        elif name != "contiguous":
            return None
        return _made(self.source, numbers, self.total, self.shape[-1], dtype)

    def _cross_entropy(self, labels: Tensor, *, ignore_index: int, reduction: str, **options: Any) -> Tensor | None:
        """torch passes on all but two arguments by name."""
        has_options = options.pop("label_smoothing") or any(value is not None for value in options.values())
        if has_options or labels.dtype != torch.long or not (self.dim() == 2 and labels.shape == self.numbers.shape):
            return None
        if not len(labels):
            return None
        numbers = None if len(labels) == self.total else self.numbers
        rows = Rows(numbers, labels, self.shape[-1], self.dtype, ignore_index)
        # torch's own reduction, over one class: it sums in the same order, and leaves the same end of the graph.
        only_class = torch.where(labels == ignore_index, -100, 0)
        return functional.nll_loss(-self.source.losses(rows)[:, None], only_class, reduction=reduction)


def _made(source: Source, numbers: Tensor, total: int, classes: int, dtype: torch.dtype) -> LazyLogits:
    lazy = numbers.new_empty((), dtype=dtype).expand(*numbers.shape, classes).as_subclass(LazyLogits)
    lazy.source, lazy.numbers, lazy.total = source, numbers, total
    return lazy


def _keeps_whole_rows(key: object) -> bool:
    """As `[..., :-1, :]` does."""
    is_plain = isinstance(key, tuple) and len(key) == 3 and all(isinstance(each, slice) for each in key[1:])
    return is_plain and key[0] is Ellipsis and key[2] == slice(None)  # type: ignore[index]
