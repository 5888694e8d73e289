"""Names parameters that do not train, in a loop whose script decides what is trained, and from when."""

from typing import Any

from torch import nn

from observatory.core.patching import Call
from observatory.engine.loop import optimized_parameters
from observatory.guards.parameters import LEAST_STEPS, PATIENCE, ParameterWatch

Weights = dict[str, nn.Parameter]


class ScriptParameterWatch(ParameterWatch):
    """A script may train in stages, so what is idle in mid-run is a suspicion. It is a warning if it lasts to the end.

    It is quiet where there are several optimizers, since one may rightly wait for any number of steps.
    """

    loop: Any  # a TorchLoop

    def on_train_start(self) -> None:
        super().on_train_start()
        self._has_several, self._backward_passes, self._is_over = len(self.loop.optimizers) > 1, 0, False
        self._orphans: set[int] | None = None  # the ids of optimized parameters that have no model and no gradient
        self._moved: set[str] | None = None  # early on. The script may put the first weights back before the end.
        self._suspects: set[str] = set()

    def on_before_backward(self) -> None:
        self._backward_passes += self.loop.models.are_training

    def _optimizer_step(self, call: Call) -> Any:
        self._has_several |= len(self.loop.optimizers) > 1
        if self._orphans is None:
            self._orphans = set(map(id, optimized_parameters(self.loop))) - set(map(id, self.loop.model.parameters()))
        if self._orphans:
            self._orphans &= {id(w) for w in optimized_parameters(self.loop) if w.requires_grad and w.grad is None}
        return super()._optimizer_step(call)

    def on_step_end(self) -> None:
        if self._moved is None and self._real_steps >= LEAST_STEPS:
            self._moved = self._before.keys() - self._unchanged().keys()
        if self.steps.tracker.updates < PATIENCE:
            return
        waiting, before = dict(self._waiting), dict(self._before)
        self._name_without_gradient()
        self._name_unchanged()
        self._waiting = {name: weight for name, weight in waiting.items() if name in self._suspects}
        self._before = {name: kept for name, kept in before.items() if name in self._suspects}
        self._orphans = set()
        self.mute("on_step_end", "on_before_backward")
        if not self._suspects:
            self.optimizer_patches.undo()

    def on_train_end(self) -> None:
        self._is_over = True
        super().on_train_end()
        has_only_differentiated = not self.steps.tracker.updates and self._backward_passes >= PATIENCE
        if has_only_differentiated and self._before and len(self._unchanged()) == len(self._before):
            self.report(
                "parameters-unchanged",
                f"No weight changed in {self._backward_passes:,} backward passes, and no optimizer took a step.",
                "Nothing was changed.",
                advice="Call optimizer.step() after the backward pass.",
            )

    def _unchanged(self) -> Weights:
        return {name: weight for name, weight in super()._unchanged().items() if name not in (self._moved or ())}

    def _name_thawed(self, least_steps: int) -> None:
        if self._is_over:
            super()._name_thawed(least_steps)

    def _name_left_out(self, weights: Weights) -> None:
        """Leaving a backbone out of the optimizer is a way to freeze it. Holding a layer that is gone is a mistake."""
        cause, advice = " The optimizer does not hold them.", "If that is meant, set requires_grad=False to save time."
        if self._orphans:
            cause += " It holds others that are in no model, as when a layer was replaced after it was built."
            advice = "Build the optimizer after the last change to the model's layers."
        severity = "warning" if self._orphans else "info"
        self._name("parameters-unchanged", "never changed", weights, cause, severity=severity, advice=advice)

    def _name(self, code: str, fault: str, weights: Weights, cause: str, **options: Any) -> None:
        if code == "parameters-without-gradient":  # a teacher or an average is often left trainable
            optimized = set(optimized_parameters(self.loop))
            weights = {name: weight for name, weight in weights.items() if weight in optimized}
        if not weights or self._has_several or len(self.loop.optimizers) > 1:
            return
        if not (self._is_over or options.get("severity")):
            self._suspects.update(weights)
            cause, options["severity"] = f"{cause} That is no fault if they are to train later.", "info"
        super()._name(code, fault, weights, cause, **options)
