"""Buffers events for a sink that exports later anyway, since fewer and larger writes take less CPU time."""

import time
from collections.abc import Callable, Sequence

from observatory.core.events import Event, Interval, Reading
from observatory.sinks.base import Exporter

_LONGEST = 2.0
_MOST_TRACES = 64  # at once, or their spans could overflow the SDK's queue


class Batched:
    """Only steps and readings wait. Anything else, such as a finding, flushes the buffer."""

    def __init__(self, sink: Exporter, unsent: Callable[[], int] = lambda: 0) -> None:
        self._sink, self._unsent = sink, unsent
        self._events: list[Event] = []
        self._traces, self._due = 0, 0.0

    def write(self, events: Sequence[Event]) -> None:
        self._events += events
        self._traces += sum(isinstance(event, Interval) and event.trace_id is not None for event in events)
        if self._traces >= _MOST_TRACES or time.monotonic() >= self._due or not all(map(_can_wait, events)):
            self._flush()

    @property
    def unsent(self) -> int:
        return self._unsent()

    def close(self) -> None:
        try:
            self._flush()
        finally:
            self._sink.close()

    def _flush(self) -> None:
        events, self._events = self._events, []
        self._traces, self._due = 0, time.monotonic() + _LONGEST
        self._sink.write(events)


def _can_wait(event: Event) -> bool:
    return isinstance(event, Reading) or (isinstance(event, Interval) and event.kind == "step")
