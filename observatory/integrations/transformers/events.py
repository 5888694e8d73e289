"""Turns Trainer's calls into the engine's events. `BatchCounting` starts each step, since a fetch does that."""

from typing import Any

from observatory.core.patching import Call
from observatory.engine.order import Stage
from observatory.integrations.transformers.plugin import TrainerPlugin
from observatory.integrations.transformers.targets import TrainerStage


class TrainerEvents(TrainerPlugin):
    title = "Following Trainer's events"
    in_evaluation = True
    only_when_sampled = ("on_step_start",)

    def on_attach(self) -> None:
        self.patches.on_undo(self.loop.engine.stop)  # without their events the others would go astray
        self.wrap(TrainerStage.METRICS_CALLBACKS, self._metrics)
        if self.run.info.kind == "train":
            self.wrap(TrainerStage.TRAIN_START_CALLBACKS, self._train_start)
            self.wrap(TrainerStage.EPOCH_START_CALLBACKS, self._epoch_start)
            self.wrap(TrainerStage.STEP_END_CALLBACKS, self._step_end)
            self.wrap(TrainerStage.EPOCH_END_CALLBACKS, self._epoch_end)
            self.wrap(TrainerStage.TRAIN_END_CALLBACKS, self._train_end)

    def on_train_start(self) -> None:
        self._follows_micro_batches = False
        self.wrap(TrainerStage.CHANGE_CALLBACKS, self._then_following, self.train_patches)
        if self.loop.plan is None:  # a loop of the user's may fetch its batches by other means
            for stage in (Stage.STEP_START_CALLBACKS, Stage.MICRO_BATCH):
                self.wrap(stage, self._within_a_step, self.train_patches)

    def on_user_callback(self, stage: Stage) -> None:
        self.wrap(stage, self._then_following, self.train_patches)

    def on_step_start(self) -> None:
        self.loop.follow_changes(closely=True)
        if not (self.loop.steps_as_stock or self._follows_micro_batches):
            self._follows_micro_batches = True
            self.run.probe(
                "Following training_step", self.wrap, Stage.MICRO_BATCH, self._then_following, self.train_patches
            )

    def _train_start(self, call: Call) -> Any:
        self.loop.start_training()
        control = call()
        self.run.listen_for_sigterm()  # a callback may have set a handler
        return control

    def _epoch_start(self, call: Call) -> Any:
        control = call()
        if self.steps.has_started:
            self.steps.start_epoch()
        return control

    def _step_end(self, call: Call) -> Any:
        if self.steps.has_started:
            self.steps.end_step(self.loop.global_step)
        return call()

    def _metrics(self, call: Call, metrics: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.loop.checkpoints.note_best()
        if isinstance(metrics, dict):
            self.loop.engine.emit("on_evaluation_end", metrics)
        return call(metrics, *args, **kwargs)

    def _epoch_end(self, call: Call) -> Any:
        self.steps.end_epoch()
        return call()

    def _train_end(self, call: Call) -> Any:
        self.loop.end_training()
        return call()

    def _within_a_step(self, call: Call, /, *args: Any) -> Any:
        self.loop.start_step()
        return call(*args)

    def _then_following(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """The script's own code may have swapped the optimizer, or added a callback."""
        result = call(*args, **kwargs)
        self.loop.follow_changes()
        return result
