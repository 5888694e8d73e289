"""Turns Trainer's calls into the engine's events. A fetch starts each step, and its micro-batches are counted."""

from enum import Enum
from typing import Any

from observatory.core.patching import Call, Patches
from observatory.engine.order import Stage
from observatory.integrations.transformers.plugin import TrainerPlugin
from observatory.integrations.transformers.targets import CALLBACK_EVENTS, TrainerStage


class TrainerEvents(TrainerPlugin):
    title = "Following Trainer's events"
    in_evaluation = is_essential = True
    only_when_sampled = ("on_step_start",)

    def on_attach(self) -> None:
        self._wrap_if_possible("Following evaluations", TrainerStage.METRICS_CALLBACKS, self._metrics, self.patches)
        if self.run.info.kind == "train":
            self._wrap_if_possible(
                "Following the accelerator", TrainerStage.CREATE_ACCELERATOR, self._create_accelerator, self.patches
            )
            self.wrap(Stage.FETCH, self._fetch)
            self.wrap(TrainerStage.TRAIN_START_CALLBACKS, self._train_start)
            self.wrap(TrainerStage.EPOCH_START_CALLBACKS, self._epoch_start)
            self.wrap(TrainerStage.STEP_END_CALLBACKS, self._step_end)
            self.wrap(TrainerStage.EPOCH_END_CALLBACKS, self._epoch_end)
            self.wrap(TrainerStage.TRAIN_END_CALLBACKS, self._train_end)

    def on_train_start(self) -> None:
        self._follows_micro_batches = False
        self._wrap_if_possible("Following new callbacks", TrainerStage.CHANGE_CALLBACKS, self._then_following)
        if self.loop.plan is None:  # a loop of the user's may fetch its batches by other means
            for stage in (Stage.STEP_START_CALLBACKS, Stage.MICRO_BATCH):
                self.wrap(stage, self._within_a_step, self.train_patches)

    def on_user_callback(self, stage: Stage) -> None:
        self._wrap_if_possible(f"Following {CALLBACK_EVENTS[stage][0]}", stage, self._then_following)

    def on_epoch_start(self) -> None:
        self.loop.epoch_loader = None

    def on_step_start(self) -> None:
        self.loop.follow_changes(closely=True)
        if not (self.loop.steps_as_stock or self._follows_micro_batches):
            self._follows_micro_batches = True
            self._wrap_if_possible("Following training_step", Stage.MICRO_BATCH, self._then_following)

    def _wrap_if_possible(self, title: str, stage: Enum, wrapper: Call, within: Patches | None = None) -> None:
        """For a stage that the other plugins can do without."""
        self.run.probe(title, self.wrap, stage, wrapper, within or self.train_patches)

    def _create_accelerator(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        self.loop.hooks.follow_accelerator(self.loop.strategy)
        return result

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

    def _fetch(self, call: Call, iterator: Any, count: int) -> Any:
        if not self.steps.has_started:
            return call(iterator, count)
        loop, tracker, timeline = self.loop, self.steps.tracker, self.run.timeline
        if tracker.epoch_is_over:
            result = call(iterator, count)
            if result[0]:  # the data went on past its promised length
                loop.start_step()
        else:
            loop.start_step()
            timeline.enter("data")
            result = call(iterator, count)
            timeline.enter("other")
        if not tracker.exhausted:
            if loop.epoch_loader is None:
                loop.epoch_loader = self._find_loader()
            tracker.fetch(len(result[0]), len(result[0]) < count or loop.has_more_batches is False)
        return result

    def _find_loader(self) -> Any:
        """After a resume the loop reads from a copy of its loader. The list is shared with any other Trainer."""
        own = self.trainer.callback_handler.train_dataloader
        if not hasattr(own, "end_of_dataloader"):
            return None
        reading = reversed(self.trainer.accelerator.gradient_state.dataloader_references)
        return next((each for each in reading if getattr(each, "dataset", None) is own.dataset), None)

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
