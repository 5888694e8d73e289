"""Notices that a run hangs, while it does, and records each thread's stack. It never ends the process."""

import sys
import threading
from time import perf_counter

from observatory.core.findings import Finding, Repeats, finding
from observatory.core.frames import stack
from observatory.core.text import duration
from observatory.detectors.stall import StallTimeout
from observatory.detectors.totals import RankTotals
from observatory.probes.timeline import Timeline

_MOST_THREADS = 32
_AWAKE = 5.0


class Watchdog:
    def __init__(self, timeline: Timeline, totals: RankTotals, least: float) -> None:
        self._timeline, self._totals = timeline, totals
        self.timeout = StallTimeout(least)
        self.stalled = self._is_overdue = False
        self._repeats = Repeats()
        self._owner = threading.get_ident()
        self._checked = self._awake_since = perf_counter()

    def check(self) -> Finding | None:
        """A run without a plan, such as a hand-written loop's, may be idle for any time between its epochs."""
        now, totals, phase = perf_counter(), self._totals, self._timeline.phase
        if now - self._checked > _AWAKE:  # the whole process was suspended
            self._awake_since = now
        self._checked = now
        plan, last = totals.plan, totals.last_step
        is_at_work = bool(plan) or phase != "other"
        if not (plan or (last and (is_at_work or self._timeline.expects_progress))):
            self.stalled = self._is_overdue = False
            return None
        step = last.step if last else plan.first_step - 1 if plan else 0
        idle = now - max(self._timeline.progressed, self._awake_since)
        allowed = self.timeout.seconds(phase, is_over=bool(plan and step >= plan.last_step))
        was_overdue, self._is_overdue = self._is_overdue, idle > allowed
        self.stalled = self._is_overdue and is_at_work
        if was_overdue or not self._is_overdue or not self._repeats.speaks():
            return None
        stacks = self._stacks()
        usual = "" if self.timeout.usual is None else f", where a step takes {duration(self.timeout.usual)}"
        where = next(iter(stacks.values()), None) or ["an unknown line"]
        return finding(
            "stall",
            step + (phase not in ("evaluate", "save")),
            f"Nothing has moved for {duration(idle)}{usual}. The run is in the phase {phase}, at {where[0]}.",
            "The stack of each thread was recorded. The process is left running.",
            severity=None if is_at_work else "info",  # the script may have left its loop, and kept the iterator
            phase=phase,
            idle_seconds=idle,
            stacks=stacks,
        )

    def _stacks(self) -> dict[str, list[str]]:
        """The training thread's first."""
        frames = sys._current_frames()
        threads = [thread for thread in threading.enumerate() if not thread.name.startswith("observatory")]
        threads.sort(key=lambda thread: thread.ident != self._owner)
        return {
            f"{t.name} ({t.native_id})": stack(frames[t.ident]) for t in threads[:_MOST_THREADS] if t.ident in frames
        }
