"""Times what goes on between the steps, which is logging, evaluation and saving, and counts what an evaluation sees."""

import functools
from time import perf_counter
from typing import Any

from observatory.core.patching import Call
from observatory.engine.order import Stage
from observatory.engine.training_plugin import TrainingPlugin
from observatory.telemetry.step_timer import COUNTING


class SideWorkTimer(TrainingPlugin):
    title = "Telemetry"
    in_evaluation = True

    def on_attach(self) -> None:
        self._timeline, self._meter, self._counter = self.run.timeline, self.steps.meter, self.loop.batch_counter()
        self._count(self.loop.evaluation.missed_batch()[0])
        self.wrap(Stage.EVAL_BATCH, self._eval_batch)
        if self.run.info.kind == "train":
            self.wrap(Stage.LOG, functools.partial(self._timeline.during, "log"))
            self.wrap(Stage.SAVE_CHECKPOINT, self._save_checkpoint)
            self.wrap(Stage.SAVE_CALLBACKS, self._save_callbacks)

    def on_train_start(self) -> None:
        self._counter = self.loop.batch_counter()

    def on_evaluation_end(self, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            if self._meter.aside and isinstance(value, int | float) and name != "epoch":
                self._meter.aside.set_metric(str(name), value)

    def _save_checkpoint(self, call: Call) -> Any:
        """What callbacks then do, such as an upload, belongs to the checkpoint."""
        with self._meter.interval("save", "save", stays_open=not self.steps.in_step):
            return call()

    def _save_callbacks(self, call: Call) -> Any:
        try:
            return self._timeline.during("save", call)
        finally:
            self._meter.end_open_interval()

    def _eval_batch(self, call: Call, batch: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._timeline.progressed = perf_counter()
        self.run.probe(COUNTING, self._count, batch)
        return call(batch, *args, **kwargs)

    def _count(self, batch: object) -> None:
        if evaluation := self._meter.aside:
            self._counter.count(batch, evaluation)
