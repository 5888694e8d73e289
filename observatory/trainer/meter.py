"""Cuts a run into intervals, and gathers the numbers of the one under way."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

from observatory.core.events import DeviceMemory, Interval
from observatory.probes.scalars import Scalars
from observatory.runtime.run import Run

LOSS_PREFIX = "loss:"


class Meter:
    """A step runs from the fetch of its batches to the next fetch, evaluation or checkpoint."""

    def __init__(self, run: Run, global_step: int) -> None:
        self._run, self._timeline = run, run.timeline
        self.step = global_step
        self.scalars = Scalars()
        self.grad_norm: Any = None
        self.mfu_seconds_per_token: float | None = None  # how long a token would take at the device's peak
        self.memory: DeviceMemory | None = None  # at the end of the last step
        self.aside: Interval | None = None  # the evaluation or checkpoint under way
        self.aside_scalars, self.asides = Scalars(), 0
        self._last_done = global_step
        self._updated: Interval | None = None
        self._after_step = False
        run.last_interval, run.step = self.close, lambda: self.step or None

    def begin_at(self, global_step: int) -> None:
        self._last_done, self.step = global_step, global_step + 1
        self.scalars, self.grad_norm = Scalars(), None

    def open_step(self) -> None:
        if not self.close_step() and not self._after_step:
            self._cut_between()
        self._after_step = True
        self.step = self._last_done + 1

    def updated(self, step: int, epochs: float | None) -> None:
        self.close_step()
        self.step = self._last_done = step
        self.scalars.add("grad_norm", self.grad_norm)
        self.grad_norm = None
        self._updated = Interval("step", step, epochs=epochs, memory=self.memory)

    def close_step(self) -> bool:
        if self._updated is None:
            return False
        interval, scalars, self._updated, self.scalars = self._updated, self.scalars, None, Scalars()
        finish = functools.partial(_fill, self.mfu_seconds_per_token)
        self._run.emit(self._timeline.cut(interval, scalars, finish))
        return True

    @contextlib.contextmanager
    def interval(self, kind: str, phase: str) -> Iterator[None]:
        if self.aside:
            previous = self._timeline.enter(phase)
            try:
                yield
            finally:
                self._timeline.enter(previous)
            return
        if not self.close_step():
            self._cut_between()
        previous = self._timeline.phase
        self.join_interval(kind, phase)
        try:
            yield
        except BaseException:
            self._timeline.note_failure()
            raise
        finally:
            self._close_aside(previous)

    def join_interval(self, kind: str, phase: str) -> None:
        self.aside, self.aside_scalars = Interval(kind, self._last_done), Scalars()
        self.asides += 1
        self._timeline.enter(phase)

    def close(self) -> None:
        self._close_aside("other")
        self.close_step()
        self._cut_between(self._run.read_memory())
        self.scalars, self.grad_norm = Scalars(), None

    def _close_aside(self, next_phase: str) -> None:
        if aside := self.aside:
            self.aside, aside.memory = None, self._run.read_memory()
            self._run.emit(self._timeline.cut(aside, self.aside_scalars, functools.partial(_fill, None)))
            self._timeline.enter(next_phase)

    def _cut_between(self, memory: DeviceMemory | None = None) -> None:
        self._run.emit(self._timeline.cut(Interval("between", self._last_done, memory=memory)))


def _fill(seconds_per_token: float | None, interval: Interval, sums: dict[str, float]) -> None:
    interval.loss, interval.grad_norm = sums.get("loss"), sums.get("grad_norm")
    interval.learning_rate = sums.get("learning_rate")
    interval.skipped = bool(sums.get("skipped"))
    if sums.get("positions", 0) > sums.get("tokens", math.inf):
        sums["padding"] = sums["positions"] - sums["tokens"]
    for name in ("samples", "tokens", "padding"):
        if name in sums:
            setattr(interval, name, 0 if interval.skipped else round(sums[name]))
    for name, total in sums.items():
        if name.startswith(LOSS_PREFIX):
            interval.values[name.removeprefix(LOSS_PREFIX)] = total / sums[f"count:{name}"]
    if seconds_per_token and interval.tokens and interval.duration:
        interval.mfu = interval.tokens * seconds_per_token / interval.duration
