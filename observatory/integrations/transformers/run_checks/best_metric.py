"""Names a `metric_for_best_model` whose worst value Trainer takes for its best."""

import numbers
from typing import Any

from observatory.guards.checks.check import NOTHING_CHANGED, RunCheck
from observatory.guards.checks.metric_direction import MetricDirection
from observatory.integrations.transformers.plugin import TrainerPlugin


class ReversedBestMetric(RunCheck, TrainerPlugin):
    title = "Checking the best metric"

    def on_train_start(self) -> None:
        args, self._direction = self.trainer.args, None
        if name := args.metric_for_best_model:
            name = name if name.startswith("eval_") else f"eval_{name}"
            self._direction = MetricDirection(name, bool(args.greater_is_better))

    def on_evaluation_end(self, metrics: dict[str, Any]) -> None:
        direction = getattr(self, "_direction", None)
        if direction and isinstance(value := metrics.get(direction.name), numbers.Real):
            self._has_value = True
            losses = [name for name in metrics if name.endswith("_loss") and direction.name.startswith(name[:-4])]
            loss = metrics[max(losses, key=len)] if losses else None
            if evidence := direction.add(float(value), float(loss) if isinstance(loss, numbers.Real) else None):
                self._speak(direction, evidence)

    def on_dry_run_end(self) -> None:
        if self._direction and self._direction.is_wrong_by_name and not hasattr(self, "_has_value"):
            self._speak(self._direction, "by its name")

    def _speak(self, direction: MetricDirection, evidence: str) -> None:
        self._direction, right = None, not self.trainer.args.greater_is_better
        self.report(
            "best-metric-reversed",
            f"{direction.claim}, {evidence}.",
            f"{NOTHING_CHANGED} load_best_model_at_end, save_total_limit and early stopping all go by it.",
            advice=f"Set greater_is_better={right}.",
            metric=direction.name,
        )
