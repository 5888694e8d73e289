"""`save_on_signal` under Trainer: where its own `save_steps` would, after the step's logging and evaluation."""

from typing import Any

from observatory.core.patching import Call
from observatory.engine.order import Stage
from observatory.guards.preemption import SaveOnSignal
from observatory.integrations.transformers.loop import TrainerLoop
from observatory.integrations.transformers.targets import TrainerStage


class TrainerSaveOnSignal(SaveOnSignal):
    loop: TrainerLoop

    def obstacle(self) -> None:
        return None

    def begin(self) -> None:
        self._saved_step: int | None = None
        self._was_reached = False
        self.wrap(TrainerStage.AFTER_STEP, self._after_step)
        self.wrap(Stage.SAVE_CHECKPOINT, self._note_saving)

    def on_step_start(self) -> None:
        super().on_step_start()
        if self.is_holding and self.steps.tracker.updates and not self._was_reached:
            self.step_aside("this subclass's training loop saves in its own way", "Save in a handler of your own.")

    def _after_step(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        result, self._was_reached = call(*args, **kwargs), True
        self.reach()
        return result

    def _note_saving(self, call: Call) -> Any:
        result = call()
        self._saved_step = self.loop.global_step
        return result

    def save(self) -> str | None:
        trainer, step = self.loop.trainer, self.loop.global_step
        folder = self.loop.checkpoints.folder(step)
        if self._saved_step != step or trainer.args.save_only_model:
            self.loop.checkpoints.save(folder)
            trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        return str(folder) if folder.exists() or not trainer.args.should_save else None
