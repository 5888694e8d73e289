"""What the checks of the weights, the updates and the checkpoints have in common."""

from observatory.engine.training_plugin import TrainingPlugin

NOTHING_CHANGED = "Nothing was changed."


class RunCheck(TrainingPlugin):
    """It only speaks. Its subclasses share one place in the order of the plugins."""

    title = "Checking the run"
