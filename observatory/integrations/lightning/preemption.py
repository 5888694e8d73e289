"""`save_on_signal` under Lightning: after `on_train_batch_end`, where its own ModelCheckpoint saves.

Any later, and a resume from an epoch's last batch would train one batch too many.
"""

from typing import Any

from observatory.core.patching import Call
from observatory.guards.preemption import SaveOnSignal


class LightningSaveOnSignal(SaveOnSignal):
    loop: Any  # a LightningLoop

    def obstacle(self) -> None:
        return None

    def begin(self) -> None:
        self._step = self.loop.trainer.global_step
        self.patches.wrap(self.loop.trainer.fit_loop.epoch_loop.batch_progress, "increment_completed", self._batch_end)

    def _batch_end(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._step != (step := self.loop.trainer.global_step):
            self._step = step
            self.loop.progress.end_step()
            self.reach()
        return call(*args, **kwargs)

    def save(self) -> str:
        """Under a name that `fit(ckpt_path="last")` finds."""
        trainer = self.loop.trainer
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        trainer.save_checkpoint(path := f"{folder}/last-{trainer.global_step}.ckpt")  # which may be in a bucket
        return path
