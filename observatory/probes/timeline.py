"""Books every moment of a run to one phase.

On an accelerator the host only launches work, so each change of phase also records an event. A phase then lasts from
one event to the next: time in which the host waited for data while the device was busy is not booked as lost.
"""

import bisect
import itertools
from collections.abc import Callable
from time import perf_counter

import torch

from observatory.core.events import WAITING_PHASES, GcPause, GcTotal, Interval, Segment
from observatory.probes.collector import Cycle, GcProbe
from observatory.probes.scalars import Scalars, has_events, recorded_event
from observatory.probes.traffic import Tally

_Mark = tuple[str, float, torch.Event | None]
Finisher = Callable[[Interval, dict[str, float]], None]
_MOST_MARKS = 50_000
_WAIT = "wait"


class Timeline:
    def __init__(self, device: torch.device, origin: float, start: float | None = None, times_gc: bool = True) -> None:
        """`origin` is the start of the run, on the clock of perf_counter."""
        self.phase = "other"
        self.failed_in: str | None = None
        self.progressed = origin
        self.gc, self.tally = GcProbe(), Tally()
        if not times_gc:
            self.gc.close()
        self.origin = origin
        self.device = device if has_events(device) else None
        self.times_events = self.device is not None
        self.marks: list[_Mark] = [(self.phase, start or origin, self._event())]

    def enter(self, phase: str) -> str:
        """Returns the phase that was left."""
        previous = self.phase
        if phase != previous and len(self.marks) < _MOST_MARKS:
            self.marks.append((phase, perf_counter(), self._event() if self.times_events else None))
        self.phase = phase
        return previous

    def wait(self, begins: bool) -> None:
        """Marks a stretch of the present phase as waiting for other ranks. Entering another phase ends it too."""
        if self.phase in WAITING_PHASES and begins != (self.marks[-1][0] == _WAIT):
            self.marks.append((_WAIT if begins else self.phase, perf_counter(), self._event()))

    def note_failure(self) -> None:
        """An exception is leaving the present phase."""
        self.failed_in = self.failed_in or self.phase

    def rebook(self, bookmark: int, phase: str) -> None:
        """Books all since this index of `marks` to `phase`, and enters it: for work that turned out to be wasted."""
        bookmark = min(bookmark, len(self.marks) - 1)
        self.marks[bookmark:] = [(phase, *self.marks[bookmark][1:])]
        self.phase = phase

    def cut(self, interval: Interval, scalars: Scalars | None = None, finish: Finisher | None = None) -> "Pending":
        """Ends an interval now, and begins the next."""
        if scalars and scalars.tensors:
            try:
                scalars.send(self.device)
            except RuntimeError:  # after a device-side assert every call fails
                self.device, self.times_events = None, False
        cycles = self.gc.take() if self.gc.cycles else []
        last = (self.phase, perf_counter(), self._event() if self.device else None)
        marks, self.marks, self.progressed = self.marks, [last], last[1]
        marks.append(last)
        if interval.kind == "step":
            self.failed_in = None
        if self.tally.sums:
            interval.traffic = self.tally.take()
        return Pending(self, interval, marks, cycles, scalars, finish)

    def close(self) -> None:
        self.gc.close()
        self.tally.close()

    def _event(self) -> torch.Event | None:
        try:
            return recorded_event(self.device) if self.device else None
        except RuntimeError:
            self.device, self.times_events = None, False
            return None


class Pending:
    """An interval that the device may not have finished. The background thread resolves it."""

    def __init__(
        self,
        timeline: Timeline,
        interval: Interval,
        marks: list[_Mark],
        cycles: list[Cycle],
        scalars: Scalars | None,
        finish: Finisher | None,
    ) -> None:
        self._timeline, self._interval, self._marks = timeline, interval, marks
        self._cycles, self._scalars, self._finish = cycles, scalars, finish

    def ready(self) -> bool:
        return self._arrived() is not False

    def resolve(self) -> Interval:
        """Where the device has not got there, its times give way to the host's and its numbers are left out."""
        interval, arrived = self._interval, bool(self._arrived())
        times = [time for _, time, _ in self._marks]
        lengths = (arrived and self._device_lengths()) or [end - start for start, end in itertools.pairwise(times)]
        interval.start = start = times[0] - self._timeline.origin
        paused = self._book_pauses(times)
        for index, length in enumerate(lengths):
            phase = self._phase(index)
            interval.segments.append(Segment(self._marks[index][0], start, length))
            start += length
            # What we collect in order to reclaim memory is a cost of recovering.
            if pause := (phase != "recovery" and min(paused.get(index, 0.0), length)):
                interval.seconds["gc"] = interval.seconds.get("gc", 0.0) + pause
            interval.seconds[phase] = interval.seconds.get(phase, 0.0) + length - pause
            if self._marks[index][0] == _WAIT:
                interval.waited[phase] = interval.waited.get(phase, 0.0) + length - pause
        if self._scalars and self._finish:
            self._finish(interval, self._scalars.sums(arrived))
        return interval

    def _phase(self, index: int) -> str:
        phase = self._marks[index][0]
        return self._marks[index - 1][0] if phase == _WAIT else phase

    def _arrived(self) -> bool | None:
        event = self._marks[-1][2]
        try:
            return None if event is None else event.query()
        except RuntimeError:
            return None

    def _device_lengths(self) -> list[float] | None:
        events = [event for _, _, event in self._marks if event is not None]
        if len(events) < len(self._marks) or not self._timeline.times_events:
            return None
        try:
            return [max(start.elapsed_time(end) / 1000, 0.0) for start, end in itertools.pairwise(events)]
        except RuntimeError:  # a back end whose events order work but keep no time
            self._timeline.times_events = False
            return None

    def _book_pauses(self, times: list[float]) -> dict[int, float]:
        paused: dict[int, float] = {}
        totals: dict[tuple[int, str], GcTotal] = {}
        for start, end, generation, collected in self._cycles:
            index = min(max(bisect.bisect(times, start) - 1, 0), len(times) - 2)
            phase, seconds = self._phase(index), end - start
            paused[index] = paused.get(index, 0.0) + seconds
            self._interval.pauses.append(GcPause(generation, phase, start - self._timeline.origin, seconds, collected))
            so_far = totals.get((generation, phase)) or GcTotal(generation, phase, 0, 0.0, 0)
            totals[generation, phase] = GcTotal(
                generation, phase, so_far.cycles + 1, so_far.seconds + seconds, so_far.collected + collected
            )
        self._interval.gc = list(totals.values())
        return paused
