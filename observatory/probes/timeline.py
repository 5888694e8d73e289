"""Attributes every moment of a run to one phase.

On an accelerator the host only launches work, so each change of phase also records a device event. A phase then lasts
from one event to the next: time in which the host waited for data while the device was busy is not counted as lost.
"""

import bisect
import itertools
import operator
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import torch

from observatory.core.events import WAITING_PHASES, GcPause, GcTotal, Interval, Traffic
from observatory.probes.collector import Cycle, GcProbe
from observatory.probes.interval_stats import IntervalStats
from observatory.probes.streams import DeviceEvent, has_events
from observatory.probes.traffic import Tally

T = TypeVar("T")
_WAIT = "wait"


class Mark(NamedTuple):
    """The start of a phase, or of a wait for other ranks within it."""

    phase: str
    time: float
    event: DeviceEvent | None


class Timeline:
    """The training thread calls `enter` at each change of phase, and `cut` at the end of each interval, as a step."""

    def __init__(self, device: torch.device, origin: float, start: float | None = None, times_gc: bool = True) -> None:
        """`origin` is the start of the run, on the clock of perf_counter."""
        self.phase = "other"
        self.failed_in: str | None = None
        self.progressed = origin
        self.expects_progress = False  # in a run without a plan: whether it is in the middle of an epoch
        self.gc, self.tally = GcProbe(), Tally()
        if not times_gc:
            self.gc.close()
        self.origin = origin
        self.device = device if has_events(device) else None
        self.times_events = self.device is not None
        self.brief = 0.0  # seconds. A shorter stretch of "other" gets no device event of its own.
        self.marks = [Mark(self.phase, start or origin, self._event())]  # of the current interval

    def enter(self, phase: str) -> None:
        self.phase = phase
        self.marks.append(Mark(phase, perf_counter(), self._entering_event() if self.times_events else None))

    def first_entered(self, phase: str) -> float | None:
        """When that phase first began in the current interval, if it has."""
        return next((mark.time for mark in self.marks if mark.phase == phase), None)

    def during(self, phase: str, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Makes the call in that phase. Within a recovery, all time counts as "recovery"."""
        if (previous := self.phase) == "recovery":
            return call(*args, **kwargs)
        self.enter(phase)
        try:
            return call(*args, **kwargs)
        except BaseException:
            self.note_failure()
            raise
        finally:
            self.enter(previous)

    def wait(self, begins: bool) -> None:
        """Marks a stretch of the present phase as waiting for other ranks. Entering another phase ends it too."""
        if self.phase in WAITING_PHASES and begins != (self.marks[-1].phase == _WAIT):
            self.marks.append(Mark(_WAIT if begins else self.phase, perf_counter(), self._event()))

    def note_failure(self) -> None:
        """An exception is leaving the present phase."""
        self.failed_in = self.failed_in or self.phase

    def rebook(self, since: int, phase: str) -> None:
        """Enters `phase` retroactively. `since` is the `len(marks)` of the earlier moment, whose phase is replaced."""
        del self.marks[max(since, 1) :]
        self.marks[-1] = self.marks[-1]._replace(phase=phase)
        self.phase = phase

    def cut(self, work: IntervalStats) -> "PendingInterval":
        """Ends an interval now, and begins the next."""
        cycles, traffic = self.gc.take(), self.tally.take()
        marks = self.marks
        self.progressed = now = perf_counter()
        self.marks = [Mark(self.phase, now, self._event())]
        marks += self.marks
        return PendingInterval(self, work, marks, cycles, traffic)

    def instant(self, work: IntervalStats) -> "PendingInterval":
        """An interval of no length, before the one under way."""
        mark = Mark("other", self.marks[0].time, self._event())
        return PendingInterval(self, work, [mark, mark], [], [])

    def close(self) -> None:
        self.gc.close()
        self.tally.close()

    def _entering_event(self) -> DeviceEvent | None:
        phase, began, event = self.marks[-1]
        return event if phase == "other" and perf_counter() - began < self.brief else self._event()

    def _event(self) -> DeviceEvent | None:
        try:
            return DeviceEvent(self.device) if self.device else None
        except RuntimeError:
            self.device, self.times_events = None, False
            return None


class PendingInterval(NamedTuple):
    """An interval that the device may not have finished. The background thread resolves it."""

    timeline: Timeline
    work: IntervalStats
    marks: list[Mark]
    cycles: list[Cycle]
    traffic: list[Traffic]

    def ready(self) -> bool:
        return self.marks[-1].event is None or self._arrived() is not False

    def resolve(self) -> Interval:
        """If the device has not finished it, the host's times are used and the device's scalars are left out."""
        phases, times = [mark.phase for mark in self.marks], [mark.time for mark in self.marks]
        arrived = bool(self._arrived())
        seconds: dict[str, float] = {}
        lengths = (arrived and self._device_lengths()) or list(map(operator.sub, times[1:], times))
        for phase, length in zip(phases, lengths, strict=False):
            seconds[phase] = seconds.get(phase, 0.0) + length
        interval = Interval(self.work.kind, self.work.step, times[0] - self.timeline.origin, seconds)
        interval.phases, interval.lengths, interval.traffic = phases, lengths, self.traffic or ()
        if self.cycles or _WAIT in seconds:
            self._split_off_pauses(interval, times, lengths)
        self.work.fill(interval, arrived)
        return interval

    def _split_off_pauses(self, interval: Interval, times: Sequence[float], lengths: list[float]) -> None:
        """Moves garbage collection to a phase of its own, and counts waits towards the phase that they are in."""
        seconds, paused = dict[str, float](), self._note_pauses(interval, times)
        interval.seconds = seconds
        for index, length in enumerate(lengths):
            phase = self._phase(index)
            # What we collect in order to reclaim memory is a cost of recovering.
            if pause := (phase != "recovery" and min(paused.get(index, 0.0), length)):
                seconds["gc"] = seconds.get("gc", 0.0) + pause
            seconds[phase] = seconds.get(phase, 0.0) + length - pause
            if self.marks[index].phase == _WAIT:
                interval.waited[phase] = interval.waited.get(phase, 0.0) + length - pause

    def _phase(self, index: int) -> str:
        phase = self.marks[index].phase
        return self.marks[index - 1].phase if phase == _WAIT else phase

    def _arrived(self) -> bool | None:
        event = self.marks[-1].event
        try:
            return None if event is None else event.query()
        except RuntimeError:
            return None

    def _device_lengths(self) -> list[float] | None:
        events = [mark.event for mark in self.marks if mark.event is not None]
        if len(events) < len(self.marks) or not self.timeline.times_events:
            return None
        try:
            pairs = itertools.pairwise(events)
            return [0.0 if start is end else max(start.seconds_until(end), 0.0) for start, end in pairs]
        except RuntimeError:  # a back end whose events order work but keep no time
            self.timeline.times_events = False
            return None

    def _note_pauses(self, interval: Interval, times: Sequence[float]) -> dict[int, float]:
        paused: dict[int, float] = {}
        totals: dict[tuple[int, str], GcTotal] = {}
        interval.pauses = pauses = []
        for start, end, generation, collected in self.cycles:
            index = min(max(bisect.bisect(times, start) - 1, 0), len(times) - 2)
            phase, seconds = self._phase(index), end - start
            paused[index] = paused.get(index, 0.0) + seconds
            pauses.append(GcPause(generation, phase, start - self.timeline.origin, seconds, collected))
            so_far = totals.get((generation, phase)) or GcTotal(generation, phase, 0, 0.0, 0)
            totals[generation, phase] = GcTotal(
                generation, phase, so_far.cycles + 1, so_far.seconds + seconds, so_far.collected + collected
            )
        interval.gc = list(totals.values())
        return paused
