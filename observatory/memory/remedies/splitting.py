"""Cuts a batch into parts by rows, and finds by experiment how their losses add up to the batch's."""

import copy
import math
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch

from observatory.core.signals import reraise_if_signalled
from observatory.memory.remedies.cross_entropy import CrossEntropyWatch
from observatory.memory.retry import until_it_fits
from observatory.probes.batches import rows_of

IGNORED_LABEL = -100
Batch = Mapping[str, Any]


class Weighing(NamedTuple):
    """How the losses of a batch's parts add up to the loss of the batch."""

    by: str  # a mean over "rows", "tokens" or "shifted" tokens, or a "sum"
    ignored: tuple[int, ...] = ()  # labels that count as little as IGNORED_LABEL
    class_weights: tuple[float, ...] = ()


def obstacle(batch: object, least_rows: int = 2) -> str | None:
    """Why this batch cannot be split, or None."""
    rows = rows_of(batch)
    if not isinstance(batch, Mapping) or rows is None:
        return "the batch is not a mapping of tensors"
    if _is_packed(batch):
        return "the batch is packed"
    for name, value in batch.items():
        if isinstance(value, Mapping) or (_has_rows(value) and len(value) != rows):
            return f"{name} does not have one entry for each row"
    return "the batch is a single row" if 0 < rows < least_rows else None


def rows(batch: Batch, start: int, stop: int) -> Any:
    part: Any = copy.copy(batch)
    part.update({name: value[start:stop] for name, value in batch.items() if _has_rows(value)})
    return part


def cloned(batch: Any) -> Any:
    """For an extra forward pass, since a model may write to its input, as Whisper's SpecAugment does."""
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


def weights(parts: list[Batch], weighing: Weighing) -> list[float]:
    """The factor for each part's loss."""
    if weighing.by == "sum":
        return [1.0] * len(parts)
    counts = [_count(part, weighing) for part in parts]
    return [count / sum(counts) for count in counts] if sum(counts) else weights(parts, Weighing("rows"))


def find_weighing(
    batch: Batch, loss_of: Callable[[Any], float], shifts_labels: bool, coarse: bool, needs_spread: bool
) -> Weighing | None:
    """Compares the loss of a few rows with that of each alone. None if no weighing fits, as in contrastive training.

    "sum" is for a loss already divided by `num_items_in_batch`. `coarse` allows for 16-bit arithmetic.
    Rows with equal losses fit any mean, so with `needs_spread` they prove nothing.
    """
    singles = cut(batch, rows_of(batch) or 1)
    counts = [_count(single, Weighing("shifted" if shifts_labels else "tokens")) for single in singles]
    chosen = _of_each_class(batch.get("labels")) or _rows_to_compare(counts)
    trials = [chosen[:2], chosen[:4]]  # the last is tried first

    def compare() -> tuple[CrossEntropyWatch, float, list[float]]:
        with CrossEntropyWatch() as watch:
            return watch, loss_of(taken(batch, trials[-1])), [loss_of(singles[index]) for index in trials[-1]]

    def take_fewer_rows(error: Exception) -> bool:
        trials.pop()
        return bool(trials)

    try:
        watch, whole, losses = until_it_fits(compare, take_fewer_rows)
    except Exception as error:
        reraise_if_signalled(error)
        return None
    if needs_spread and all(math.isclose(loss, whole, rel_tol=1e-6) for loss in losses):
        return None
    return _best_fit(whole, losses, [singles[index] for index in trials[-1]], _candidates(watch, shifts_labels), coarse)


def has_like_rows(batch: Batch) -> bool:
    """Whether all rows have one class, or equally many labels. Any mean fits those, so they prove nothing."""
    labels = batch.get("labels")
    if not isinstance(labels, torch.Tensor) or labels.dim() == 0:
        return True
    marks = labels.cpu() if labels.dim() == 1 else (labels.cpu() != IGNORED_LABEL).flatten(1).sum(1)
    return bool((marks == marks[0]).all())


def _of_each_class(labels: object) -> list[int] | None:
    """Rows of one class would hide that a loss weighs its classes."""
    if not isinstance(labels, torch.Tensor) or labels.dim() != 1:
        return None
    by_class = {label: index for index, label in enumerate(labels.tolist()) if label != IGNORED_LABEL}
    chosen = list(by_class.values())
    return chosen + [index for index in range(len(labels)) if index not in chosen] if len(chosen) > 1 else None


def _candidates(watch: CrossEntropyWatch, shifts_labels: bool) -> list[Weighing]:
    """The likeliest first. There are none where the class weights are made from each batch."""
    if len(watch.class_weights) > 1:
        return []
    by_labels = ("shifted", "tokens") if shifts_labels else ("tokens", "shifted")
    as_seen = [Weighing(by, tuple(watch.ignored), next(iter(watch.class_weights), ())) for by in by_labels]
    return as_seen + [Weighing(by) for by in (*by_labels, "rows", "sum")]


def _rows_to_compare(labels: list[float]) -> list[int]:
    """Where one row has nearly all the labels, a sum looks like a mean. So such a row is taken twice."""
    most, *others = sorted(range(len(labels)), key=lambda index: -labels[index])
    second = others.pop(0) if others and 2 * labels[others[0]] >= labels[most] else most
    return [most, second, *reversed(others)]


def taken(batch: Batch, indices: list[int]) -> Any:
    """The batch with only those rows."""
    part: Any = copy.copy(batch)
    for name, value in batch.items():
        if _has_rows(value):
            part[name] = value[indices] if isinstance(value, torch.Tensor) else [value[index] for index in indices]
    return part


def _best_fit(
    whole: float, losses: list[float], singles: list[Batch], candidates: list[Weighing], coarse: bool
) -> Weighing | None:
    if not whole or not math.isfinite(whole):
        return None

    def fits(weighing: Weighing) -> bool:
        shares = zip(weights(singles, weighing), losses, strict=True)
        total = sum(weight * loss for weight, loss in shares if weight)
        return math.isclose(total, whole, rel_tol=1e-2 if coarse else 2e-5)

    best = next(filter(fits, candidates), None)
    return None if best and best.by != "sum" and fits(Weighing("sum")) else best  # one row had all that counts


def _count(part: Batch, weighing: Weighing) -> float:
    labels = part.get("labels")
    if weighing.by == "rows" or not isinstance(labels, torch.Tensor):
        return rows_of(part) or 0
    labels = labels.cpu()[..., 1:] if weighing.by == "shifted" and labels.dim() > 1 else labels.cpu()
    if labels.is_floating_point():
        return int((labels != IGNORED_LABEL).sum())
    labels = labels[~torch.isin(labels.long(), torch.tensor([IGNORED_LABEL, *weighing.ignored], device="cpu"))].long()
    if not (by_class := weighing.class_weights):
        return len(labels)
    return float(torch.tensor(by_class, device="cpu")[labels.clamp(0, len(by_class) - 1)].sum())


def _has_rows(value: object) -> bool:
    return value.dim() > 0 if isinstance(value, torch.Tensor) else isinstance(value, list | tuple)


def _is_packed(batch: Batch) -> bool:
    if any(str(name).startswith(("cu_seq", "seq_idx")) for name in batch):
        return True
    positions = batch.get("position_ids")
    if not isinstance(positions, torch.Tensor) or positions.dim() != 2 or "attention_mask" in batch:
        return False
    return bool((positions.cpu().diff() < 0).any())
