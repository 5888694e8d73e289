"""The numbers of a job by step, thinned for a chart."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from observatory.core.events import Interval
from observatory.detectors.history import Curve, Point

Curves = dict[str, dict[str, list[Point]]]
_MOST_NAMES = 128  # of a group


def curves_of(intervals: Iterable[Interval], most: int) -> Curves:
    groups: dict[str, dict[str, Curve]] = defaultdict(dict)
    for interval in intervals:
        for group, numbers in _numbers(interval):
            curves = groups[group]
            for name, value in numbers.items():
                if value is not None and (name in curves or len(curves) < _MOST_NAMES):
                    (curves.get(name) or curves.setdefault(name, Curve(most))).add(interval.step, value)
    return {group: {name: each.points() for name, each in curves.items()} for group, curves in groups.items() if curves}


def _numbers(interval: Interval) -> Iterator[tuple[str, Mapping[str, float | None]]]:
    if interval.kind == "step":
        numbers = {name: getattr(interval, name) for name in ("loss", "learning_rate", "grad_norm", "mfu")}
        numbers["seconds"] = seconds = interval.duration
        for name, count in (("samples_per_second", interval.samples), ("tokens_per_second", interval.tokens)):
            numbers[name] = count / seconds if count and seconds else None
        yield "step", numbers
        yield "phases", interval.seconds
    if interval.memory:
        yield "memory", {"allocated": interval.memory.allocated, "peak": interval.memory.peak}
    yield "losses" if interval.kind == "step" else "evaluation", interval.values
    yield "logged", interval.logged
    yield "spans", interval.spans
