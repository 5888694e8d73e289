"""Reports a non-finite loss at its step. This needs the value, so it waits for the background thread."""

import math

from observatory.core.events import Event, Interval
from observatory.core.findings import Finding, Repeats, finding


class NonFiniteLosses:
    def __init__(self) -> None:
        self._repeats = Repeats()

    def detect(self, step: Event) -> Finding | None:
        if not isinstance(step, Interval) or step.loss is None or math.isfinite(step.loss):
            return None
        if not self._repeats.speaks():
            return None
        if step.skipped:
            action = "Its gradients were non-finite too, and the update was skipped."
        elif step.grad_norm is not None and math.isfinite(step.grad_norm):
            action = "Its gradients were finite, as with a fully masked micro-batch, so the update was kept."
        else:
            action = "The update was not skipped."
        return finding(
            "nonfinite-loss",
            step.step,
            f"The loss was {step.loss}.",
            action,
            corrected=step.skipped,
            loss=step.loss,
            grad_norm=step.grad_norm,
            occurrences=self._repeats.count,
        )
