"""Names evaluation batches with a non-finite loss, which some releases leave out of `eval_loss` without a word."""

import math
from typing import Any

import torch

from observatory.core.findings import Repeats
from observatory.core.patching import Call
from observatory.engine.order import Stage
from observatory.engine.training_plugin import TrainingPlugin


class EvaluationLosses(TrainingPlugin):
    title = "Checking evaluation losses"
    checks = "evaluation loss"
    in_evaluation = True

    def on_attach(self) -> None:
        self._batches = 0
        self._finite: Any = 0
        self._repeats = Repeats()
        if isinstance(missed := self.loop.evaluation.missed_batch()[1], torch.Tensor):
            self._count(missed)
        self.wrap(Stage.EVAL_BATCH, self._eval_batch)

    def _eval_batch(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if isinstance(result, tuple | list) and result and isinstance(result[0], torch.Tensor):
            self.guarded(self._count, result[0])
        return result

    def _count(self, loss: torch.Tensor) -> None:
        self._finite = self._finite + loss.isfinite().all()
        self._batches += 1

    def on_evaluation_end(self, metrics: dict[str, Any]) -> None:
        batches, bad = self._batches, self._batches - int(self._finite)
        self._batches = self._finite = 0
        if bad and self._repeats.speaks():
            name, value = next(((k, v) for k, v in metrics.items() if k.endswith("_loss")), ("its loss", None))
            hidden = isinstance(value, float) and math.isfinite(value)
            effect = f"Trainer left them out and reports {name}={value:.4g}." if hidden else f"So {name} is not finite."
            self.report(
                "nonfinite-eval-loss",
                f"{bad} of {batches} evaluation batches had a NaN or infinite loss. {effect}",
                "The metrics are left as Trainer computed them.",
                nonfinite_batches=bad,
                batches=batches,
            )
