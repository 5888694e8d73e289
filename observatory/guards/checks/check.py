"""What the checks of the weights, the updates and the checkpoints have in common."""

from observatory.engine.training_plugin import TrainingPlugin

NOTHING_CHANGED = "Nothing was changed."


class RunCheck(TrainingPlugin):
    """It only speaks. Its subclasses share one place in the order of the plugins."""

    title = "Checking the run"

    def on_dry_run_end(self) -> None:
        """`observatory check` is about to end the run. A check that waits for a save, or for warmup, speaks now."""
