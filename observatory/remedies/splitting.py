"""Cuts a batch into parts by rows, and finds by experiment how their losses add up to the batch's."""

import copy
import math
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from observatory.core.oom import is_oom
from observatory.core.signals import reraise_if_signalled
from observatory.probes.batches import rows_of

IGNORED_LABEL = -100
Batch = Mapping[str, Any]


def obstacle(batch: object) -> str | None:
    rows = rows_of(batch)
    if not isinstance(batch, Mapping) or rows is None:
        return "the batch is not a mapping of tensors"
    if _is_packed(batch):
        return "the batch is packed"
    for name, value in batch.items():
        if isinstance(value, Mapping) or (_has_rows(value) and len(value) != rows):
            return f"{name} does not have one entry for each row"
    return "the batch is a single row" if rows == 1 else None


def rows(batch: Batch, start: int, stop: int) -> Any:
    part: Any = copy.copy(batch)
    part.update({name: value[start:stop] for name, value in batch.items() if _has_rows(value)})
    return part


def cloned(batch: Any) -> Any:
    """For an extra pass, since a model may write to its input, as Whisper's SpecAugment does."""
    if isinstance(batch, MutableMapping):
        clone = copy.copy(batch)
        clone.update({name: cloned(value) for name, value in batch.items()})
        return clone
    if type(batch) in (list, tuple):
        return type(batch)(map(cloned, batch))
    return batch.clone() if isinstance(batch, torch.Tensor) else batch


def cut(batch: Batch, parts: int) -> list[Any]:
    total = rows_of(batch) or 1
    length = math.ceil(total / parts)
    return [rows(batch, start, start + length) for start in range(0, total, length)]


def weights(parts: list[Batch], weighing: str) -> list[float]:
    if weighing == "sum":
        return [1.0] * len(parts)
    counts = [_count(part, weighing) for part in parts]
    return [count / sum(counts) for count in counts] if sum(counts) else weights(parts, "rows")


def find_weighing(
    batch: Batch, loss_of: Callable[[Any], float], shifts_labels: bool, coarse: bool, needs_spread: bool
) -> str | None:
    """Holds the loss of a few rows against those of each alone. None if no weighing fits, as in contrastive training.

    "sum" is for a loss already divided by the items of the whole window. `coarse` allows for 16-bit arithmetic.
    Rows with equal losses fit any mean, so with `needs_spread` they prove nothing.
    """
    singles = cut(batch, rows_of(batch) or 1)
    telling = _telling_rows([_count(single, "shifted" if shifts_labels else "tokens") for single in singles])
    for indices in (telling[:4], telling[:2]):
        try:
            whole = loss_of(taken(batch, indices))
            losses = [loss_of(singles[index]) for index in indices]
        except Exception as error:
            reraise_if_signalled(error)
            if not is_oom(error):
                return None
        else:
            if needs_spread and all(math.isclose(loss, whole, rel_tol=1e-6) for loss in losses):
                return None
            return _best_fit(whole, losses, [singles[index] for index in indices], shifts_labels, coarse)
    return None


def _telling_rows(labels: list[int]) -> list[int]:
    """Where one row has nearly all the labels, a sum looks like a mean. So such a row is taken twice."""
    most, *others = sorted(range(len(labels)), key=lambda index: -labels[index])
    second = others.pop(0) if others and 2 * labels[others[0]] >= labels[most] else most
    return [most, second, *reversed(others)]


def taken(batch: Batch, indices: list[int]) -> Any:
    part: Any = copy.copy(batch)
    for name, value in batch.items():
        if _has_rows(value):
            part[name] = value[indices] if isinstance(value, torch.Tensor) else [value[index] for index in indices]
    return part


def _best_fit(whole: float, losses: list[float], singles: list[Batch], shifts_labels: bool, coarse: bool) -> str | None:
    if not whole or not math.isfinite(whole):
        return None
    likeliest_first = ("shifted", "tokens", "rows", "sum") if shifts_labels else ("tokens", "shifted", "rows", "sum")
    for weighing in likeliest_first:
        shares = zip(weights(singles, weighing), losses, strict=True)
        if math.isclose(
            sum(weight * loss for weight, loss in shares if weight), whole, rel_tol=1e-2 if coarse else 2e-5
        ):
            return weighing
    return None


def _count(part: Batch, weighing: str) -> int:
    labels = part.get("labels")
    if weighing == "rows" or not isinstance(labels, torch.Tensor):
        return rows_of(part) or 0
    labels = labels.cpu()
    return int(((labels[..., 1:] if weighing == "shifted" and labels.dim() > 1 else labels) != IGNORED_LABEL).sum())


def _has_rows(value: object) -> bool:
    return value.dim() > 0 if isinstance(value, torch.Tensor) else isinstance(value, list | tuple)


def _is_packed(batch: Batch) -> bool:
    if any(str(name).startswith(("cu_seq", "seq_idx")) for name in batch):
        return True
    positions = batch.get("position_ids")
    if not isinstance(positions, torch.Tensor) or positions.dim() != 2 or "attention_mask" in batch:
        return False
    return bool((positions.cpu().diff() < 0).any())
