"""A plugin that corrects Trainer itself, and so may look at it."""

from typing import Any

from observatory.engine.training_plugin import TrainingPlugin
from observatory.integrations.transformers.loop import TrainerLoop


class TrainerPlugin(TrainingPlugin):
    loop: TrainerLoop

    @property
    def trainer(self) -> Any:
        return self.loop.trainer
