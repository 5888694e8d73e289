"""Offers `SlicedLoss` and `FusedLoss` to the plugins that recover, in any loop."""

from dataclasses import replace

from observatory.compat.torch import forward_hooks, is_compiled
from observatory.core.authorship import is_library_code
from observatory.core.text import size
from observatory.memory.breakdown.explainer import Explainer
from observatory.memory.failure import Failure
from observatory.memory.head import output_head
from observatory.memory.plugin import MemoryPlugin
from observatory.memory.remedies.fused_loss import FusedLoss
from observatory.memory.remedies.remedy import UNAFFECTED
from observatory.memory.remedies.sliced_loss import SlicedLoss, StandIn

_SLICED = f"Computed {SlicedLoss.label}. {UNAFFECTED}"


class TransformersMemory(MemoryPlugin):
    """The base of the plugins that know what transformers' models and Trainer need memory for."""

    title = "Recovering memory in transformers' models"


class LanguageLoss(TransformersMemory):
    title = "Computing the loss in slices"
    only_when_sampled = ("on_step_start", "on_step_end")

    def on_attach(self) -> None:
        self._sliced = self.share(SlicedLoss(self.gauges, self._unfit_for_slices))
        self.share(FusedLoss(self.gauges, lambda: self.loop.model, self._unfit_for_fusing))
        self.patches.on_undo(self._sliced.close)
        self._averted: Failure | None = None  # in the step under way

    def on_train_start(self) -> None:
        self._sliced.close()
        if self.run.allocator and self.settings.allows(SlicedLoss.switch) and not self._unfit_for_slices():
            self._sliced.stand_by(lambda stand_in: self.guarded(self._note, stand_in))

    def on_step_start(self) -> None:
        self._sliced.look_again()

    def on_step_end(self) -> None:
        failure, self._averted = self._averted, None
        if not (failure and failure.memory):
            return
        explainer, breakdown = self.find(Explainer), failure.breakdown
        advice = explainer and explainer.advise(failure)
        self.report(
            "oom-recovered",
            f"The loss needed {size(failure.requested or 0)} for copies of the logits, more than {self.loop.device} "
            f"had free. {breakdown or ''}".strip(),
            _SLICED,
            advice=advice.text if advice else self.advice_for(failure),
            corrected=True,
            phase=failure.phase,
            remedies=[SlicedLoss.switch],
            exact=True,
            requested_bytes=failure.requested,
            allocated_bytes=failure.memory.allocated,
            capacity_bytes=failure.memory.capacity,
            fragmented=False,
            **(breakdown.evidence() if breakdown else {}),
            **(advice.evidence() if advice else {}),
        )

    def _note(self, stand_in: StandIn) -> None:
        if stand_in.is_proven and self.first_time("averted"):
            memory, explainer = self.gauges.read(), self.find(Explainer)
            at_the_loss = memory and memory._replace(reserved=None)
            failure = Failure("backward", False, stand_in.needed, at_the_loss)
            self._averted = replace(failure, breakdown=explainer.measure(None) if explainer else None)
            self.steps.sample_closely()
        elif not stand_in.is_proven and self.first_time("near"):
            message = f"The loss needs {size(stand_in.needed)} for copies of the logits, which might not have fitted."
            self.report("memory-pressure", message, _SLICED, severity="info", advice=self.loop.smaller_batch(2))

    def _unfit_for_slices(self) -> str | None:
        if output_head(self.loop.model) is None:
            return "the model is not one of transformers' language models"
        return "it is not used under torch.compile" if is_compiled(self.loop.wrapped_model) else None

    def _unfit_for_fusing(self, failure: Failure) -> str | None:
        if unfit := self._unfit_for_slices():
            return unfit
        if self.loop.strategy.is_sharded or self.loop.wrapped_model.__class__.__name__ == "DataParallel":
            return "the head's weight is spread over several devices"
        if reader := self.loop.user_code.in_loss() or self.loop.user_code.in_micro_batch() or self._users_module():
            return f"{reader} may read the logits"
        return None if failure.on_host or self._are_logits_large(failure) else "the logits take little of the memory"

    def _are_logits_large(self, failure: Failure) -> bool:
        """If the head itself has failed, no loss has seen them."""
        capacity = failure.memory and failure.memory.capacity
        return not capacity or self._sliced.are_logits_large(capacity) or (failure.requested or 0) > capacity / 4

    def _users_module(self) -> str | None:
        """One through which the logits pass, and that could keep them until the weights have changed."""
        head = output_head(self.loop.model)
        for module in self.loop.model.modules():
            code = (type(module).forward, module.forward, *forward_hooks(module).values())
            if any(each is head for each in module.modules()) and not all(map(is_library_code, code)):
                return f"code of yours in {type(module).__name__}"
        return None
