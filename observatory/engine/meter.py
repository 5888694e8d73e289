"""Cuts a run into intervals, and gathers the numbers of the one under way."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from observatory.core.events import DeviceMemory
from observatory.engine.own_numbers import OwnNumbers
from observatory.probes.interval_stats import IntervalStats, LongIntervalStats
from observatory.runtime.run import Run

_BRIEF = 100e-6  # seconds. Events cost too much to time the loop's own few lines between two phases.


class Meter:
    """A step runs from the fetch of its batches to the next fetch, evaluation or checkpoint."""

    def __init__(self, run: Run, global_step: int) -> None:
        self._run, self._timeline, self._emit = run, run.timeline, run.emit
        self._timeline.brief = _BRIEF
        self.step = global_step
        self.work = IntervalStats(run.timeline.device)
        self.grad_norm: Any = None
        self.peak_seconds_per_token: float | None = None
        self.memory: DeviceMemory | None = None  # at the end of the last step, if that was sampled
        self.aside: LongIntervalStats | None = None  # the evaluation or checkpoint under way
        self._last_done = global_step
        self.own_numbers = OwnNumbers(run)
        self._done: IntervalStats | None = None  # from a step's update until it is closed
        self._after_step = self._is_left_open = False
        run.last_interval, run.step = self.close, lambda: self.step or None

    def begin_at(self, global_step: int) -> None:
        self._last_done, self.step = global_step, global_step + 1
        self.work, self.grad_norm = IntervalStats(self._timeline.device), None
        self._timeline.enter("other")  # auto_find_batch_size comes here from the phase that failed

    def open_step(self) -> None:
        if self._is_left_open:
            self.end_open_interval()
        elif not (self.close_step() or self._after_step):
            self._cut_between()
        if self.own_numbers.has_any:  # since the last step was closed, and so still under its number
            stats = IntervalStats(self._timeline.device).named("between", self._last_done)
            self._emit(self._timeline.instant(self.own_numbers.move_to(stats)))
        self._after_step = True
        self.step = self._last_done + 1

    def updated(self, step: int, epochs: float | None, reads_memory: bool) -> None:
        if self._done:
            self.close_step()
        self.memory = self._run.read_memory() if reads_memory else None
        self.step = self._last_done = step
        self.work.add("grad_norm", self.grad_norm)
        self.grad_norm = None
        self._done = self.work.named("step", step, self.memory)
        self.work.epochs, self.work.peak_seconds_per_token = epochs, self.peak_seconds_per_token

    def close_step(self) -> bool:
        if not self._done:
            return False
        self._emit(self._timeline.cut(self.own_numbers.move_to(self._done)))
        self._done, self._timeline.failed_in, self.work = None, None, IntervalStats(self._timeline.device)
        return True

    @contextlib.contextmanager
    def interval(self, kind: str, phase: str, stays_open: bool = False) -> Iterator[None]:
        """One that stays open lasts until `end_open_interval`, or until the next begins."""
        self.end_open_interval()
        previous = self._timeline.phase
        if self.aside:
            self._timeline.enter(phase)
            try:
                yield
            finally:
                self._timeline.enter(previous)
            return
        self.begin_interval(kind, phase)
        try:
            yield
            self._is_left_open = stays_open
        except BaseException:
            self._timeline.note_failure()
            raise
        finally:
            if self._is_left_open:
                self._timeline.enter(previous)
            else:
                self.end_interval(previous)

    def end_open_interval(self) -> None:
        if self._is_left_open:
            self.end_interval(self._timeline.phase)

    def begin_interval(self, kind: str, phase: str) -> None:
        if not self.close_step():
            self._cut_between()
        self.join_interval(kind, phase)

    def give_up_step(self) -> None:
        """What has been gathered since the last update was no step."""
        if not (self.aside or self.close_step()):
            self.work = IntervalStats(self._timeline.device)
            self._cut_between()

    def log(self, values: Mapping[Any, object], in_step: bool) -> None:
        """What a framework logs. Under the step that is under way, or else that which came last."""
        self.own_numbers.log(values, is_lenient=True)
        if not (self.aside or self._done or in_step):
            self._cut_between()

    def join_interval(self, kind: str, phase: str) -> None:
        self.aside = LongIntervalStats(self._timeline.device).named(kind, self._last_done)
        self._timeline.enter(phase)

    def close(self) -> None:
        self.end_interval("other")
        self.close_step()
        self._cut_between(self._run.read_memory())
        self.grad_norm = None

    def end_interval(self, next_phase: str) -> None:
        if aside := self.aside:
            self.aside, self._is_left_open, aside.memory = None, False, self._run.read_memory()
            aside.send_totals()
            self._emit(self._timeline.cut(self.own_numbers.move_to(aside)))
            self._timeline.enter(next_phase)

    def _cut_between(self, memory: DeviceMemory | None = None) -> None:
        stats = IntervalStats(self._timeline.device).named("between", self._last_done, memory)
        self._emit(self._timeline.cut(self.own_numbers.move_to(stats)))
