"""Writes into each checkpoint where in the data the run stands."""

from dataclasses import replace
from typing import Any

from observatory.core.patching import Call
from observatory.data import dataloader_state
from observatory.data.continuation import Progress
from observatory.data.dataloader_state import DataloaderState, EpochBegin
from observatory.engine.epoch_tracker import Position
from observatory.engine.order import Stage
from observatory.integrations.accelerate.dataloader_tracker import DataloaderTracker
from observatory.integrations.transformers.plugin import TrainerPlugin
from observatory.integrations.transformers.steps.step_plan import StepPlan
from observatory.integrations.transformers.targets import TrainerStage
from observatory.snapshots.random_state import RandomState, capture_random
from observatory.snapshots.snapshot import restoring


class DataloaderCheckpoint(TrainerPlugin):
    title = "Saving the data loader's state"

    def on_attach(self) -> None:
        self.loop.hook(Stage.SAVE_CHECKPOINT)  # a resume relies on this plugin before it starts, so it fails now
        self._data = self.share(DataloaderTracker())

    def on_train_start(self) -> None:
        patches = self.train_patches if self.loop.plan and self.settings.allows("resume") else None
        self._data.follow(
            self.trainer.callback_handler.train_dataloader, self.steps.tracker, self.run.timeline, patches
        )
        self._generators, self._description = self._data.loader.data_generators, self._data.loader.describe_data()
        self._epoch_begin: EpochBegin | None = None
        self._epoch_closed = False
        self._at_stop: RandomState | None = None
        self._generators_then: dict[str, Any] = {}  # at the start of the latest step, or at the stop
        if patches:
            self.wrap(Stage.SAVE_CHECKPOINT, self._save_checkpoint, patches)
            self.wrap(TrainerStage.EPOCH_START_CALLBACKS, self._epoch_start_callbacks, patches)
        if not (patches and self._generators):
            self.mute("on_step_start")

    def on_epoch_start(self) -> None:
        self._epoch_closed = False
        self._data.note_epoch_order()

    def on_step_start(self) -> None:
        self._generators_then = self._generators.states()

    def on_epoch_end(self) -> None:
        self._epoch_closed = self.steps.tracker.epoch_is_over or not self.trainer.control.should_training_stop
        self._at_stop = None if self._epoch_closed else capture_random(self.loop.device)
        self._generators_then = self._generators.states()

    def _epoch_start_callbacks(self, call: Call) -> Any:
        self._epoch_begin = EpochBegin(capture_random(), self._generators.states())
        return call()

    def _save_checkpoint(self, call: Call) -> Any:
        """A checkpoint can come in the next step, as on SIGTERM, or after an evaluation that only the stop caused."""
        then = (self.steps.random_at_start if self.steps.in_step else None) or self._at_stop
        with restoring(then and capture_random(self.loop.device)):
            if then:
                then.restore()
            result = call()
        self.run.probe("Writing our file into checkpoints", self._write)
        return result

    def _write(self) -> None:
        tracker, state, control, data = self.steps.tracker, self.trainer.state, self.trainer.control, self._data
        cut_short = control.should_epoch_stop and not (control.should_training_stop or self.steps.in_step)
        is_over = tracker.epoch_is_over or self._epoch_closed or cut_short
        offset = plan.schedule_offset if (plan := self.find(StepPlan)) else 0
        position = Position(tracker.position.epoch + 1) if is_over else tracker.position
        step, length = state.global_step - offset, state.max_steps - offset
        progress = Progress(state.global_step, step, length, tracker.config, position, tracker.promised)
        if is_over:
            saved = DataloaderState(progress, self._epoch_closed, sampler_state=data.sampler_now())
        elif position.is_start:  # the first step of an epoch did not get to its update
            saved = DataloaderState(progress, True, data.epoch_order, sampler_state=data.sampler_state)
        else:
            saved = DataloaderState(progress, False, data.epoch_order, *data.read_ahead.mark, data.sampler_state)
        have_moved_on = self.steps.in_step or self._at_stop is not None
        saved = replace(
            saved,
            data_generators=self._generators_then if have_moved_on else self._generators.states(),
            epoch_begin=None if is_over else self._epoch_begin,
            data=self._description,
        )
        if (folder := self.loop.checkpoints.folder(state.global_step)).is_dir():
            dataloader_state.write(saved, folder, self.loop.strategy.rank, state.epoch)
