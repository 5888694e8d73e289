"""Joins the outputs of a split evaluation batch into those that the whole batch would have given."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from observatory.memory.remedies import splitting

Join = Callable[[list[Any], list[Any]], Any]  # takes the outputs of the parts, and the parts
Pick = Callable[[Any], Any]
UNKNOWN: Any = object()  # stands for the outputs of two rows, where they do not fit


class UnjoinableError(Exception):
    """An output cannot be put together from the outputs of single rows."""


def plan(
    once: Any,
    twice: Any,
    weigh: Callable[[Pick], splitting.Weighing | None],
    padding: int,
    pick: Pick = lambda whole: whole,
) -> Join:
    """Infers how to join from two outputs: `once` of a single row, and `twice` of a batch with that row twice.

    `weigh` finds how a scalar output adds up, given a function that picks it out. `padding` pads rows of token ids.
    """
    if isinstance(once, torch.Tensor):
        if once.numel() == 1 and (once.dim() == 0 if twice is UNKNOWN else twice.numel() == 1):
            if weighing := weigh(pick):
                return functools.partial(_weighed, weighing)
            raise UnjoinableError
        if twice is not UNKNOWN and twice.shape == (2, *once.shape):  # a single row was squeezed
            return lambda outputs, parts: _cat([o[None] if o.dim() == once.dim() else o for o in outputs], 0, padding)
        axis = _axis_of_rows(once, twice)
        return lambda outputs, parts: _cat(outputs, axis, padding)
    if once is None:
        return lambda outputs, parts: None
    if not isinstance(once, Mapping | list | tuple) or (twice is UNKNOWN and isinstance(once, list) and len(once) == 1):
        raise UnjoinableError
    if twice is not UNKNOWN and len(twice) != len(once):
        if isinstance(once, Mapping) or len(twice) != 2 * len(once):
            raise UnjoinableError
        return lambda outputs, parts: type(outputs[0])(row for output in outputs for row in output)

    def inner(key: Any) -> Join:
        return plan(once[key], twice if twice is UNKNOWN else twice[key], weigh, padding, lambda got: pick(got)[key])

    keys = once if isinstance(once, Mapping) else range(len(once))
    return functools.partial(_each, {key: inner(key) for key in keys})


def _axis_of_rows(once: torch.Tensor, twice: Any) -> int:
    is_text = not once.is_floating_point()  # sampling gives it any length, and several rows for one
    if twice is UNKNOWN:
        if is_text or len(once) == 1:
            return 0
    elif once.dim() == twice.dim():
        doubled = [axis for axis in range(once.dim()) if twice.shape[axis] == 2 * once.shape[axis]]
        if doubled and (is_text or once.numel() * 2 == twice.numel()):
            return doubled[0]
    raise UnjoinableError


def _each(joins: dict[Any, Join], outputs: list[Any], parts: list[Any]) -> Any:
    joined = {key: join([output[key] for output in outputs], parts) for key, join in joins.items()}
    kind = type(outputs[0])
    return kind(joined if isinstance(outputs[0], Mapping) else joined.values())


def _weighed(weighing: splitting.Weighing, outputs: list[torch.Tensor], parts: list[Any]) -> torch.Tensor:
    """A mean over a part without a label is NaN, and has no weight."""
    shares = zip(splitting.weights(parts, weighing), outputs, strict=True)
    total = torch.stack([weight * output.double() for weight, output in shares if weight]).sum(0)
    return (total if outputs[0].is_floating_point() else total.round()).to(outputs[0].dtype)


def _cat(outputs: list[torch.Tensor], axis: int, padding: int) -> torch.Tensor:
    if axis == 0 and outputs[0].dim() > 1 and len(lengths := {output.shape[1] for output in outputs}) > 1:
        fill = splitting.IGNORED_LABEL if outputs[0].is_floating_point() else padding
        outputs = [
            torch.cat([o, o.new_full((len(o), max(lengths) - o.shape[1], *o.shape[2:]), fill)], 1) for o in outputs
        ]
    return torch.cat(outputs, axis)
