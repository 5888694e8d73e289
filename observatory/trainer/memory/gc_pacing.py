"""Moves garbage collections to step boundaries, where their pauses have come to matter."""

import gc
import math
from time import perf_counter
from typing import Any, NamedTuple

from observatory.core.patching import Call
from observatory.core.text import duration
from observatory.remedies import gc_schedule
from observatory.trainer.part import Part

_SWITCH = "gc-schedule"
_SHARE = 0.01
_LEAST_STEPS = 5
_LEAST_PAUSE = 0.05
_WINDOW_STEPS = 1000
_WINDOW_SECONDS = 30.0
_FULL_EVERY = 100
_GROWTH = 0.005  # of a memory's capacity


class _Clocks(NamedTuple):
    """They stand still in evaluations and checkpoints."""

    steps: int
    seconds: float
    paused: float


class GcPacing(Part):
    """Full collections fall on multiples of one step count, so that ranks seldom wait for each other's in turn."""

    title = "Scheduling garbage collection"
    depth = 95  # last, so that what other parts collect at the boundary does not count
    only_when_sampled = ("boundary", "step_end")

    def attach(self) -> None:
        self._timeline, self._scheduling = self.session.run.timeline, False
        self._steps, self._seconds, self._paused = 0, 0.0, 0.0
        self._start: _Clocks | None = None
        self._marks: list[float] = []  # of memory in use, past which all is collected
        self._earlier, self._full_every = _Clocks(0, 0.0, 0.0), _FULL_EVERY

    def begin(self) -> None:
        self._start = None

    def boundary(self) -> None:
        """Steps count up to here, with their callbacks, unless a recovery was in them."""
        if self._scheduling:
            if gc_schedule.is_wanted():
                self._collect()
            return
        self.step_end()
        start, self._start = self._start, self._clocks()
        if start:
            self._slide_window()
            self._steps += self._start.steps - start.steps
            self._seconds += self._start.seconds - start.seconds
            self._paused += self._start.paused - start.paused
        if self._paused > _LEAST_PAUSE and self._is_costly() and self.first_time("costly"):
            self._take_over()

    def step_end(self) -> None:
        if self._timeline.first_entered("recovery"):
            self._start = None

    def _slide_window(self) -> None:
        """Only its older half is dropped: against a few steps, any one full collection would look costly."""
        steps, seconds = self._steps - self._earlier.steps, self._seconds - self._earlier.seconds
        if steps >= _WINDOW_STEPS and seconds >= _WINDOW_SECONDS:
            self._earlier = _Clocks(steps, seconds, self._paused - self._earlier.paused)
            self._steps, self._seconds, self._paused = self._earlier

    def _collect(self) -> None:
        gc.collect(1)
        gc_schedule.complete_other_collections()
        # A cycle that has outlived one boundary waits for a full collection, and may hold tensors.
        if any(now > mark for now, mark in zip(self._used(), self._marks, strict=True)):
            gc_schedule.collect_unfrozen()
            self._set_marks()
        elif self.trainer.state.global_step % self._full_every == 0:
            self._collect_all()

    def _after_batch(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Or a step would hold the garbage of all its batches."""
        if gc_schedule.is_wanted():
            gc.collect(0)
        return call(*args, **kwargs)

    def _used(self) -> tuple[int, int]:
        """On the device and on the host."""
        memory, host = self.session.run.read_memory(), self.session.run.host
        return memory.allocated if memory else 0, host.private_bytes() if host else 0

    def _set_marks(self) -> None:
        """They do not follow use down, or each rise of a heap that goes up and down would cost a collection."""
        self._marks = [now + _GROWTH * capacity for now, capacity in zip(self._used(), self._capacities, strict=True)]

    def _collect_all(self) -> None:
        """Beside short steps, full collections could cost more than those that they replace."""
        start = perf_counter()
        if gc_schedule.collect_unfrozen():
            self._full_every = _FULL_EVERY
        elif perf_counter() - start > _SHARE / 2 * self._full_every * self._seconds / self._steps:
            self._full_every *= 2

    def _clocks(self) -> _Clocks:
        meter, updates = self.session.meter, self.session.ledger.updates
        return _Clocks(
            updates, perf_counter() - meter.aside_seconds, self._timeline.gc.seconds - meter.aside_gc_seconds
        )

    def _is_costly(self) -> bool:
        return self._steps >= _LEAST_STEPS and self._paused > _SHARE * self._seconds and gc_schedule.is_wanted()

    def _take_over(self) -> None:
        self._scheduling = self.settings.allows(_SWITCH)
        action = (
            f"Young objects are now collected between batches, and all of them every {_FULL_EVERY} steps or more, "
            "or when memory has grown."
        )
        if self._scheduling:
            self.patches.on_undo(lambda: gc_schedule.give_back(self))
            gc_schedule.take_over(self)
            memory, host = self.session.run.read_memory(), self.session.run.host
            self._capacities = (memory and memory.capacity) or math.inf, host.read().limit if host else math.inf
            self._set_marks()
            self.patches.wrap(self.trainer.callback_handler, "on_substep_end", self._after_batch)
            self.session.tell_at_every_step(self, "boundary")
        self.say(
            "gc-scheduled",
            f"Garbage collection paused the last {self._steps} steps for {duration(self._paused)}, "
            f"{self._paused / self._seconds:.1%} of their time.",
            action if self._scheduling else self.settings.why_not(_SWITCH),
            pause_seconds=self._paused,
            share=self._paused / self._seconds,
        )
