"""The first remedy: calls only the operator that failed again, after making just enough room for it."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from observatory.compat import dispatch
from observatory.compat.saved_tensors import Node
from observatory.compat.torch import MODULE_CALL, is_compiled, is_in_backward
from observatory.core.findings import Repeats
from observatory.core.patching import Call, Patches
from observatory.core.text import size
from observatory.engine.order import Stage
from observatory.memory.breakdown.explainer import Explainer
from observatory.memory.failure import Breakdown, Failure
from observatory.memory.headroom import Headroom
from observatory.memory.operators import Interceptor, MakeRoom
from observatory.memory.plugin import MemoryPlugin, note_failure
from observatory.memory.recovered import report_recovery
from observatory.memory.remedies import kernels
from observatory.memory.remedies.remedy import UNAFFECTED
from observatory.memory.remedies.saved_activations import SavedActivations
from observatory.memory.remedies.sliced_loss import SlicedLoss
from observatory.memory.rescues import Rescue, Rescues
from observatory.probes.streams import is_capturing

SWITCH, OFFLOAD = "retry-operator", "offload-activations"
_COMPILED = "it is not used where torch.compile has run"


@dataclass
class _Attempts:
    """Those of one operator."""

    graph_ends: list[Node | None]
    breakdown: Breakdown | None = None
    has_reclaimed: bool = False


class OperatorRetry(MemoryPlugin):
    title = "Retrying an operator"
    in_evaluation = True
    only_when_sampled = ("on_step_start", "on_step_end")

    def on_attach(self) -> None:
        self._state = self.share(Rescues(SavedActivations(self.gauges), self._obstacle(), self._before_replay))
        self._interceptor = Interceptor(self.loop.device, self._new_attempts, self._note_operator)
        self._while_on, self._repeats = Patches(), Repeats()
        self._headroom, self._evaluations = (Headroom(self.settings.pressure_threshold) for _ in range(2))
        self._phase: str | None = None  # where the timeline's is too coarse
        self.patches.on_undo(self._while_on.undo)
        self._until_called = Patches(functools.partial(self._engine.blame, self))
        self.patches.on_undo(self._until_called.undo)
        if not self._state.obstacle:
            self.wrap(Stage.EVAL_BATCH, self._eval_batch)

    def _obstacle(self) -> str | None:
        if not (self.settings.allows("replay") and self.settings.allows(SWITCH)):
            return "the settings forbid it"
        if self.loop.strategy.replicas > 1 or self.loop.device.type in ("xla", "meta"):
            return "it cannot follow the operators of nn.DataParallel or XLA"
        # There it could only collect garbage, which is worth its price where one rank's error would end them all.
        is_plain_cpu = self.loop.device.type == "cpu" and self.loop.strategy.is_alone
        return "a CPU has nowhere to offload to" if is_plain_cpu else None

    def on_train_start(self) -> None:
        self._while_on.undo()
        self._headroom, self._state.obstacle = Headroom(self.settings.pressure_threshold), self._obstacle()
        if self._state.obstacle:
            self.mute("on_step_start", "on_before_backward", "on_step_end", "on_evaluation_batch")
        else:
            self.wrap(Stage.FETCH, self._fetch, self.train_patches)
            self.wrap(Stage.FORWARD, self._forward, self.train_patches)

    def on_optimizer_change(self) -> None:
        self._headroom.note_change()

    def on_model_change(self) -> None:
        if self.steps.tracker.updates > 1:  # the first two steps always have this event
            self._headroom.note_change()

    def on_step_start(self) -> None:
        if not self._headroom.start_step(self.gauges.read()) or self._state.is_planned:
            self._turn_on()

    def on_before_backward(self) -> None:
        self._headroom.sample(self.gauges.read())

    def on_step_end(self) -> None:
        self._headroom.sample(self.steps.meter.memory)
        self._headroom.end_step()
        if self._state.is_on:
            self.steps.sample_closely()
        self._finish()

    def on_epoch_end(self) -> None:
        self._finish()

    def on_train_end(self) -> None:
        self._finish()

    def _finish(self) -> None:
        self._while_on.undo()
        self._report()

    # When it is on.

    def _fetch(self, call: Call, iterator: Any, count: int) -> Any:
        fetched = call(iterator, count)
        if fetched[0]:
            self._state.elements, is_larger = self._headroom.measure(fetched[0])
            if is_larger and self.steps.in_step:
                self._turn_on()
        return fetched

    def _forward(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self.steps.in_step and self.loop.train_loader is None:  # the script makes its batches itself
            self._state.elements, is_larger = self._headroom.measure([(*args, kwargs)])
            if is_larger:
                self._turn_on()
        return call(*args, **kwargs)

    def _eval_batch(self, call: Call, batch: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The first batch, and one that is larger than any before."""
        if self._evaluations.measure([batch])[1]:
            return self._evaluate(call, batch, *args, **kwargs)
        return call(batch, *args, **kwargs)

    def on_evaluation_batch(self, batch: object) -> None:
        """Nothing tells where the script's evaluation ends, so only its next call of a model is covered."""
        self._until_called.undo()
        if self._evaluations.measure([batch])[1] and not is_compiled(model := self.loop.model):
            dispatch.undo_before_compiling(self._until_called)
            for module in (model, *model.children()):  # it may be a container of models
                self._until_called.hook(module, MODULE_CALL, self._evaluate)

    def _evaluate(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._until_called.undo()
        if self._state.is_on or self.steps.in_step:
            return call(*args, **kwargs)
        self._phase = "evaluate"
        try:
            self._intercept()
            result = call(*args, **kwargs)
        finally:
            self._while_on.undo()
            self._phase = None
        self.guarded(self._report)
        return result

    def _before_replay(self) -> None:
        self._headroom.note_error(None)
        self._state.unreported, self._state.offloaded = None, 0
        if self.steps.in_step:
            self.guarded(self._turn_on)

    def _turn_on(self) -> None:
        """Until the step ends."""
        if not self._state.is_on and self._intercept():
            self.steps.sample_closely()
            self.wrap(Stage.CLIP, self._clip, self._while_on)
            if not self.steps.tracker.updates:
                self.wrap(Stage.OPTIMIZER_STEP, self._first_update, self._while_on)

    def _intercept(self) -> bool:
        state, patches = self._state, self._while_on
        if not state.obstacle and (dispatch.has_compiled() or is_compiled(self.loop.wrapped_model)):
            state.obstacle = _COMPILED
        if not (state.obstacle or self._interceptor.turn_on(patches)):
            state.obstacle = "this torch has no dispatch key to spare"
        if state.obstacle:
            return False
        state.is_on = True
        patches.on_undo(functools.partial(setattr, state, "is_on", False))
        patches.on_undo(state.activations.settle)
        dispatch.undo_before_compiling(patches)
        if self.loop.strategy.is_sharded:
            patches.on_undo(dispatch.around_storage_resizing(self._interceptor.retrying))
        return True

    def _clip(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._phase = "clipping"
        try:
            return call(*args, **kwargs)
        finally:
            self._phase = None

    def _first_update(self, call: Call) -> Any:
        """Where memory is short, the optimizer's state must not be cut from the cache's large blocks, for good."""
        sliced = self.find(SlicedLoss)
        if self._state.unreported or (sliced and sliced.saved_bytes):
            self.gauges.reclaim(collect=False)
        return call()

    def _note_operator(self) -> None:
        """Until there is a plan, whose errors are not reported."""
        if not self._state.is_planned and (explainer := self.find(Explainer)):
            self.guarded(explainer.note_operator)

    # Within an operator that has failed.

    def _new_attempts(self, graph_ends: list[Node | None]) -> MakeRoom:
        attempts = _Attempts(graph_ends)
        return lambda error: bool(self.guarded(self._make_room, attempts, error))

    def _make_room(self, attempts: _Attempts, error: Exception) -> bool:
        state = self._state
        if is_capturing(self.loop.device):
            return False
        if is_first := state.unreported is None:
            attempts.breakdown = None if state.is_planned else self.breakdown_of(error)
        failure = replace(
            self.gauges.failure_of(error, self._phase_now(), state.elements), breakdown=attempts.breakdown
        )
        rescue = state.unreported = state.unreported or Rescue(failure)
        rescue.errors += 1
        self._headroom.note_error(failure.memory)
        # Garbage must not make a plan. But a collection is slow, and under a plan the cause is known.
        reclaims_first = is_first and not state.is_planned
        if state.activations.settle() or (not reclaims_first and self._offload(attempts, failure, rescue)):
            return True
        if not attempts.has_reclaimed:
            attempts.has_reclaimed, freed = True, self.gauges.reclaim()
            rescue.freed = max(rescue.freed, freed)
            return True
        state.unreported, state.offloaded = None, 0  # whoever catches the error will need less, or more
        breakdown = attempts.breakdown or self.breakdown_of(error)
        note_failure(error, replace(failure, breakdown=breakdown, step=self.steps.number))
        return False

    def _offload(self, attempts: _Attempts, failure: Failure, rescue: Rescue) -> bool:
        state, memory = self._state, failure.memory
        is_hopeless = memory and memory.capacity is not None and (failure.requested or 0) > memory.capacity
        if failure.on_host or is_hopeless or not self.settings.allows(OFFLOAD):
            return False
        state.activations.take_over(attempts.graph_ends)
        if not state.activations.offload(failure.shortfall or failure.requested or 1):
            return False
        on_host = state.activations.host_bytes
        state.offloaded, rescue.offloaded = max(state.offloaded, on_host), max(rescue.offloaded, on_host)
        return True

    def _phase_now(self) -> str:
        phase = self._phase or ("backward" if is_in_backward() else self.run.timeline.phase)
        return "forward" if phase == "recovery" else phase

    def _report(self) -> None:
        rescue = self._state.take()
        if rescue is None or self._state.is_planned or not self._repeats.speaks():
            return
        means = f"Moved {size(rescue.offloaded)} of activations to the host" if rescue.offloaded else "Reclaimed memory"
        is_exact = not kernels.silent_failures(self.run.allocator, [self.loop.model])
        effect = UNAFFECTED if is_exact else f"This is inexact: {kernels.CHANGED}."
        report_recovery(
            self,
            rescue.failure,
            f"{means}, and called only the operator that had failed again. {effect}",
            remedies=[SWITCH, OFFLOAD if rescue.offloaded else "reclaim"],
            exact=is_exact,
            attempts=rescue.errors + 1,
            offloaded_bytes=rescue.offloaded or None,
            occurrences=self._repeats.count,
            **rescue.freed.evidence(),
        )
