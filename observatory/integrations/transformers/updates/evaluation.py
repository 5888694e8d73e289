"""Names evaluation batches with a non-finite loss, which some releases leave out of `eval_loss` without a word."""

import math
from typing import Any

import torch

from observatory.core.findings import Repeats
from observatory.core.patching import Call
from observatory.integrations.transformers.part import Part


class EvaluationLosses(Part):
    title = "Checking evaluation losses"
    checks = "evaluation loss"
    in_evaluation = True

    def attach(self) -> None:
        self._batches = 0
        self._finite: Any = 0
        self._repeats = Repeats()
        if isinstance(missed := self.session.missed_batch().get("losses"), torch.Tensor):
            self._count(missed)
        self.patches.wrap(self.trainer, "prediction_step", self._prediction_step, takes=2)
        for event in ("on_evaluate", "on_predict"):
            self.patches.wrap(self.trainer.callback_handler, event, self._on_metrics, takes=4)

    def _prediction_step(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if isinstance(result, tuple | list) and result and isinstance(result[0], torch.Tensor):
            self.session.guarded(self, self._count, result[0])
        return result

    def _count(self, loss: torch.Tensor) -> None:
        self._finite = self._finite + loss.isfinite().all()
        self._batches += 1

    def _on_metrics(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self.session.guarded(self, self._judge, kwargs["metrics"] if "metrics" in kwargs else args[3])
        return call(*args, **kwargs)

    def _judge(self, metrics: dict[str, Any]) -> None:
        batches, bad = self._batches, self._batches - int(self._finite)
        self._batches = self._finite = 0
        if bad and self._repeats.speaks():
            name, value = next(((k, v) for k, v in metrics.items() if k.endswith("_loss")), ("its loss", None))
            hidden = isinstance(value, float) and math.isfinite(value)
            effect = f"Trainer left them out and reports {name}={value:.4g}." if hidden else f"So {name} is not finite."
            self.say(
                "nonfinite-eval-loss",
                f"{bad} of {batches} evaluation batches had a NaN or infinite loss. {effect}",
                "The metrics are left as Trainer computed them.",
                nonfinite_batches=bad,
                batches=batches,
            )
