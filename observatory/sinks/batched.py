"""Gathers events for a sink that exports later anyway, since each visit after a step finds the caches cold."""

import time
from collections.abc import Callable, Sequence

from observatory.core.events import Event, Interval, Reading
from observatory.core.metrics import Metric, Point
from observatory.sinks.base import Sink

_LONGEST = 2.0
_MOST_EVENTS = 64


class Batched:
    """Only steps and readings wait. Anything else, such as a finding, goes on at once and takes them along."""

    def __init__(self, sink: Sink, unsent: Callable[[], int] = lambda: 0) -> None:
        self._sink, self._unsent = sink, unsent
        self._events: list[Event] = []
        self._values: dict[tuple[Metric, tuple[str, ...]], float] = {}
        self._observations: list[Point] = []
        self._due = 0.0

    def write(self, events: Sequence[Event], points: Sequence[Point]) -> None:
        self._events += filter(_is_exported, events)
        for point in points:
            if point.metric.type == "histogram":
                self._observations.append(point)
            else:
                earlier = self._values.get(point[:2], 0.0) if point.metric.type == "counter" else 0.0
                self._values[point[:2]] = earlier + point.value
        if len(self._events) >= _MOST_EVENTS or time.monotonic() >= self._due or not all(map(_can_wait, self._events)):
            self._pass_on()

    @property
    def unsent(self) -> int:
        return self._unsent()

    def close(self) -> None:
        try:
            self._pass_on()
        finally:
            self._sink.close()

    def _pass_on(self) -> None:
        events, points = self._events, [Point(*series, value) for series, value in self._values.items()]
        points += self._observations
        self._events, self._values, self._observations = [], {}, []
        self._due = time.monotonic() + _LONGEST
        self._sink.write(events, points)


def _is_exported(event: Event) -> bool:
    """Of a step that is no trace, the points tell all."""
    return not (isinstance(event, Interval) and event.kind == "step" and event.trace_id is None)


def _can_wait(event: Event) -> bool:
    return isinstance(event, Reading) or (isinstance(event, Interval) and event.kind == "step")
