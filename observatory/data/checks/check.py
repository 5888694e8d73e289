"""The base of the checks of the data."""

import functools

from observatory.core.patching import Patches
from observatory.engine.rows import HostBatch, HostBatches
from observatory.engine.training_plugin import TrainingPlugin

UNCHANGED = "Nothing was changed."


class DataCheck(TrainingPlugin):
    """It reads the batches that `RowTap` shows, until it has spoken or knows that it never will."""

    title = "Checking the data"
    is_listening = False

    def on_attach(self) -> None:
        self._listening = Patches()
        self.patches.on_undo(self._listening.undo)
        if batches := self.find(HostBatches):
            self._listening.on_undo(batches.subscribe(functools.partial(self.guarded, self.on_batch)))
            self.is_listening = True

    def on_batch(self, batch: HostBatch) -> None:
        """Up to one step before the batch is trained on, and at the latest before its backward pass."""
        self.finish()

    def finish(self) -> None:
        self.is_listening = False
        self._listening.undo()
