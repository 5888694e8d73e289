"""Freezes the long-lived objects, where the interpreter's full collections keep walking them."""

import gc
import math
from collections import deque
from time import perf_counter

from observatory.core.text import duration
from observatory.engine.training_plugin import TrainingPlugin
from observatory.memory.remedies import gc_schedule
from observatory.probes.collector import Cycle, GcProbe

_SWITCH = "gc-schedule"
_SHARE = 0.01  # of the time
_LEAST_COLLECTIONS = 3
_LEAST_PAUSE = 0.05
_GROWTH = 0.005  # of a memory's capacity


class GcPacing(TrainingPlugin):
    """Young collections stay with the interpreter: putting them off would let cycles that hold tensors pile up."""

    title = "Scheduling garbage collection"
    only_when_sampled = ("on_step_start",)

    def on_attach(self) -> None:
        self._probe = GcProbe()
        self.patches.on_undo(self._probe.close)
        self.patches.on_undo(gc_schedule.thaw)
        self._young = 0  # collections of the middle generation since the last full one
        self._full: deque[Cycle] = deque(maxlen=_LEAST_COLLECTIONS)  # the latest that the interpreter began
        self._marks: list[float] = []  # of memory in use, past which all is thawed

    def on_train_start(self) -> None:
        self._probe.take()
        self._full.clear()
        self._began = self._clear_since = perf_counter()

    def on_step_start(self) -> None:
        cycles = self._probe.take()
        if gc_schedule.is_frozen():
            if self._marks and any(now > mark for now, mark in zip(self._used(), self._marks, strict=True)):
                gc_schedule.thaw()  # what has died since the freeze may hold memory that is now wanted
            self._young = 0
            return
        for cycle in cycles:
            self._note(cycle)
        if len(self._full) == self._full.maxlen and gc.isenabled():
            self._freeze_if_it_pays()

    def _note(self, cycle: Cycle) -> None:
        """The interpreter begins a full collection only after so many young ones. Any other was asked for."""
        if cycle.generation == 2:
            if self._young > gc.get_threshold()[2]:
                if len(self._full) == self._full.maxlen:
                    self._clear_since = self._full[0].end
                self._full.append(cycle)
            self._young = 0
        self._young += cycle.generation == 1

    def _freeze_if_it_pays(self) -> None:
        """Freezing takes a full collection itself, so the steps that are left must be due several."""
        loop, now, count = self.loop, perf_counter(), len(self._full)
        paused = sum(cycle.end - cycle.start for cycle in self._full)
        share = paused / (now - self._clear_since)
        updates = max(self.steps.tracker.updates, 1)
        steps_left = loop.max_steps - loop.global_step if loop.max_steps else updates  # with no plan, as many again
        seconds_left = steps_left * (now - self._began) / updates
        if paused < _LEAST_PAUSE or share < _SHARE or share * seconds_left < 2 * paused / count:
            return
        action = self.settings.why_not(_SWITCH)
        if frozen := self.settings.allows(_SWITCH) and gc_schedule.freeze():
            action = "The objects that live now were frozen, so that later collections pass over them."
            self._set_marks()
        elif self.settings.allows(_SWITCH):
            action = "Nothing was changed, since objects had been frozen already."
        # After a thaw it takes twice the evidence, so freezing again and again cannot come to cost much.
        self._full, self._clear_since = deque(maxlen=2 * count), perf_counter()
        if self.first_time("costly"):
            message = f"The last {count} full garbage collections took {duration(paused)}, {share:.1%} of the time."
            self.report("gc-scheduled", message, action, corrected=frozen, pause_seconds=paused, share=share)

    def _used(self) -> tuple[int, int]:
        """On the device and on the host."""
        memory, host = self.run.read_memory(), self.run.host
        return memory.allocated if memory else 0, host.private_bytes() if host else 0

    def _set_marks(self) -> None:
        memory, host = self.run.read_memory(), self.run.host
        capacities = (memory and memory.capacity) or math.inf, host.read().limit if host else math.inf
        self._marks = [now + _GROWTH * capacity for now, capacity in zip(self._used(), capacities, strict=True)]
