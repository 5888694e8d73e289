"""The checks' view of a Lightning Trainer, through its public attributes alone."""

import numbers
from typing import Any

import torch

from observatory.core.patching import temporarily
from observatory.engine.loop import TrainingLoop
from observatory.guards.checks.check import NOTHING_CHANGED, RunCheck
from observatory.guards.checks.metric_direction import MetricDirection


def lightning_trainer(loop: TrainingLoop) -> Any:
    trainer = getattr(loop, "trainer", None)
    return trainer if hasattr(trainer, "lightning_module") else None


def training_step(trainer: Any, inputs: tuple[Any, Any]) -> Any:
    """Without a log entry, and past DDP."""
    module = trainer.lightning_module
    with temporarily(module, log=_ignore, log_dict=_ignore), trainer.precision_plugin.train_step_context():
        return module.training_step(*inputs[0], **inputs[1])


def _ignore(*args: object, **kwargs: object) -> None:
    return None


class ReversedMonitor(RunCheck):
    """ModelCheckpoint and EarlyStopping take the smallest value of `monitor`, unless they are given another `mode`."""

    title = "Checking the monitored metric"

    def on_train_start(self) -> None:
        trainer = lightning_trainer(self.loop)
        callbacks = (*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks) if trainer else ()
        watched = {(getattr(each, "monitor", None), getattr(each, "mode", None)) for each in callbacks}
        self._directions = {
            (name, mode): MetricDirection(name, mode == "max") for name, mode in watched if name and mode
        }

    def on_evaluation_end(self, metrics: dict[str, Any]) -> None:
        values = {name: float(value) for name, value in metrics.items() if _is_on_host(value)}
        losses = [value for name, value in values.items() if name.endswith(("loss", "loss_epoch"))]
        for key, direction in list(getattr(self, "_directions", {}).items()):
            if direction.name in values and (evidence := direction.add(values[direction.name], _only(losses))):
                self._speak(key, evidence)

    def on_dry_run_end(self) -> None:
        for key in [key for key, direction in self._directions.items() if direction.is_wrong_by_name]:
            self._speak(key, "by its name")

    def _speak(self, key: tuple[str, str], evidence: str) -> None:
        direction, right = self._directions.pop(key), "min" if key[1] == "max" else "max"
        message, advice = f"{direction.claim}, {evidence}.", f'Pass mode="{right}" beside monitor="{direction.name}".'
        self.report("best-metric-reversed", message, NOTHING_CHANGED, advice=advice, metric=direction.name)


def _is_on_host(value: object) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, torch.Tensor) and value.is_cpu and value.numel() == 1)


def _only(values: list[float]) -> float | None:
    return values[0] if len(values) == 1 else None
