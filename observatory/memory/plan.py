"""After an error: covers the shortfall ahead of time, at the lowest cost that was measured, and reports that cost."""

from time import perf_counter

from observatory.core.patching import Patches
from observatory.memory.costs import Costs
from observatory.memory.offloaded_layers import OffloadedLayers
from observatory.memory.plugin import MemoryPlugin
from observatory.memory.recompute_trial import RecomputeTrial
from observatory.memory.remedies.checkpointing import layers_of
from observatory.memory.remedies.remedy import Remedy
from observatory.memory.rescues import Rescues
from observatory.memory.slowdown import Slowdown
from observatory.memory.training_remedies import TrainingRemedies
from observatory.probes.shards import local_part

_PATIENCE = 8  # steps with room, before the plan is dropped


class MemoryPlan(MemoryPlugin):
    title = "Planning for a shortfall of memory"
    only_when_sampled = ("on_step_start", "on_step_end")

    def on_train_start(self) -> None:
        self._costs, self._step_patches = Costs(), Patches()
        self._slowdown, self._trial = Slowdown(self, self._costs), RecomputeTrial(self.loop)
        self._offload: OffloadedLayers | None = None  # from the first error on
        self._depth = self._roomy_steps = 0
        self._room: int | None = None  # at the start of the step, if that was not known to fit
        self.train_patches.on_undo(self._step_patches.undo)
        if rescues := self.find(Rescues):
            rescues.is_planned = False
            self.train_patches.on_undo(lambda: setattr(rescues, "is_planned", False))

    def on_model_change(self) -> None:
        if self._offload:
            self._offload.layers = layers_of(self.loop.model)

    def on_step_start(self) -> None:
        self._step_patches.undo()
        rescues, remedies = self.find(Rescues), self.find(TrainingRemedies)
        self._room = self._room_now() if rescues and rescues.is_on else None
        if self._offload and self._offload.is_needed and self._room is not None:
            if self.steps.tracker.updates > 1:  # after the first, it is the optimizer's state that has taken the room
                self._offload.relearn(self._room)
            self._offload.start_step(self._room, self._step_patches)
        self._costs.begin_step(self._engaged(remedies), remedies.stack.depth if remedies else 0)

    def on_step_end(self) -> None:
        self._step_patches.undo()
        rescues, remedies = self.find(Rescues), self.find(TrainingRemedies)
        began = self.run.timeline.first_entered("forward")
        seconds = perf_counter() - began if began and not (remedies and remedies.is_disturbed) else None
        is_new = bool(rescues and rescues.offloaded and not rescues.is_planned)
        if rescues:
            self._revise(rescues, remedies, seconds)
        if seconds and not is_new:
            self._costs.clean_step(seconds)
        self._slowdown.after_step()
        if self._engaged(remedies) or (self.settings.max_slowdown and not self.loop.strategy.is_alone):
            self.steps.sample_closely()

    def on_epoch_end(self) -> None:
        self._step_patches.undo()

    def on_train_end(self) -> None:
        self._step_patches.undo()
        self._slowdown.after_step(at_end=True)

    def _engaged(self, remedies: TrainingRemedies | None) -> list[Remedy]:
        own = [self._offload] if self._offload and self._offload.is_needed else []
        return [*own, *(remedies.stack.engaged if remedies else ())]

    def _room_now(self) -> int:
        """A script may clear the last step's gradients only after this."""
        gradients = (local_part(weight.grad) for weight in self.loop.model.parameters() if weight.grad is not None)
        return self.gauges.room() + sum(each.nbytes for each in gradients if not (each.is_sparse or each.is_cpu))

    def _revise(self, rescues: Rescues, remedies: TrainingRemedies | None, seconds: float | None) -> None:
        offloaded, rescues.offloaded = rescues.offloaded, 0
        room, self._room = self._room, None
        if offloaded:
            self._offload = self._offload or OffloadedLayers(self, rescues)
        if (offload := self._offload) is None:
            return
        offload.end_step(offloaded)
        depth, self._depth = self._depth, remedies.stack.depth if remedies else 0
        if depth != self._depth:  # the step now needs less, or more, by an amount that only another error can tell
            offload.needs = {}
        if offloaded:
            offload.learn(offloaded, self._room_now() if room is None else room)
        if remedies and seconds:
            self._trial.after_step(remedies, offload, seconds / max(rescues.elements, 1))
            self._depth = remedies.stack.depth
        self._roomy_steps = self._roomy_steps + 1 if offload.is_needed and offload.is_idle else 0
        if self._roomy_steps >= _PATIENCE:
            offload.needs = {}
            action = f"Stepped down from {offload.label}."
            self.report("remedy-lifted", "There is room again.", action, remedy=offload.switch)
        rescues.is_planned = offload.is_needed or bool(remedies and remedies.checkpointing.limit)
