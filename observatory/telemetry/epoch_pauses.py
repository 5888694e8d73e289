"""Tells `slow-step` when the loop is between two epochs, where workers start and scripts do their housekeeping."""

from collections.abc import Callable

from observatory.engine.training_plugin import TrainingPlugin


class EpochPauses(TrainingPlugin):
    title = "Watching for slow steps"

    def on_attach(self) -> None:
        self.patches.on_undo(lambda: self._expect(lambda: False))

    def on_epoch_end(self) -> None:
        self._expect(lambda: True)

    def on_epoch_start(self) -> None:
        """Until its first forward pass."""
        meter, timeline, first = self.steps.meter, self.run.timeline, self.loop.global_step + 1
        self._expect(lambda: meter.step < first or (meter.step == first and not timeline.first_entered("forward")))

    def _expect(self, is_expected: Callable[[], bool]) -> None:
        self.run.worker.slow_steps.is_expected = is_expected
