"""Names parameters that do not train, in a loop whose script has chosen what its optimizer holds."""

from typing import Any

from torch import nn

from observatory.core.patching import Call
from observatory.engine.loop import optimized_parameters
from observatory.guards.parameters import PATIENCE, ParameterWatch


class ScriptParameterWatch(ParameterWatch):
    """It is quiet where there are several optimizers, since one may rightly wait for any number of steps."""

    loop: Any  # a TorchLoop

    def on_train_start(self) -> None:
        super().on_train_start()
        self._has_several, self._backward_passes = len(self.loop.optimizers) > 1, 0
        self._has_orphans: bool | None = None  # parameters of no model that get no gradient, known at the first update

    def on_before_backward(self) -> None:
        self._backward_passes += 1

    def _optimizer_step(self, call: Call) -> Any:
        self._has_several |= len(self.loop.optimizers) > 1
        if self._has_orphans is None:
            outside = set(optimized_parameters(self.loop)) - set(self.loop.model.parameters())
            self._has_orphans = any(weight.requires_grad and weight.grad is None for weight in outside)
        return super()._optimizer_step(call)

    def on_train_end(self) -> None:
        super().on_train_end()
        has_only_differentiated = not self.steps.tracker.updates and self._backward_passes >= PATIENCE
        if has_only_differentiated and self._before and len(self._unchanged()) == len(self._before):
            self.report(
                "parameters-unchanged",
                f"No weight changed in {self._backward_passes:,} backward passes, and no optimizer took a step.",
                "Nothing was changed.",
                advice="Call optimizer.step() after the backward pass.",
            )

    def _name_left_out(self, weights: dict[str, nn.Parameter]) -> None:
        """Leaving a backbone out of the optimizer is a way to freeze it. Holding a layer that is gone is a mistake."""
        cause, advice = " The optimizer does not hold them.", "If that is meant, set requires_grad=False to save time."
        if self._has_orphans:
            cause += " It holds others that are in no model, as when a layer was replaced after it was built."
            advice = "Build the optimizer after the last change to the model's layers."
        severity = None if self._has_orphans else "info"
        self._name("parameters-unchanged", "never changed", weights, cause, severity=severity, advice=advice)

    def _name(self, code: str, fault: str, weights: dict[str, nn.Parameter], cause: str, **options: Any) -> None:
        if code == "parameters-without-gradient":  # a teacher or an average is often left trainable
            optimized = set(optimized_parameters(self.loop))
            weights = {name: weight for name, weight in weights.items() if weight in optimized}
        if weights and not self._has_several and len(self.loop.optimizers) < 2:
            super()._name(code, fault, weights, cause, **options)
