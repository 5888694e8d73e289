"""A plugin of a training loop, and the events that it can hear. `order.py` shows when each comes."""

from typing import Any, ClassVar

from observatory.core.settings import Settings
from observatory.engine.loop import TrainingLoop
from observatory.engine.order import Stage
from observatory.engine.plugin import Host, Plugin


class TrainingPlugin(Plugin[TrainingLoop]):
    in_evaluation: ClassVar[bool] = False  # whether it also serves an evaluation outside training

    def __init__(self, host: Host, loop: TrainingLoop, settings: Settings) -> None:
        super().__init__(host, loop, settings)
        self.run, self.steps = loop.run, loop.steps

    @classmethod
    def before_run(cls, settings: Settings) -> None:
        """A run with this plugin is being set up, and its model may not be on the device yet."""

    def on_before_train(self) -> None:
        """Training is about to be set up. A plugin that joins a loop late misses this."""

    def on_train_start(self) -> None:
        """The optimizer, the scheduler and the data loader exist. It comes again if training starts again."""

    def on_optimizer_change(self) -> None:
        """After `on_train_start`, and whenever the script has put another optimizer in its place."""

    def on_user_callback(self, stage: Stage) -> None:
        """The script has a callback in that stage. It comes once for each, at the start or when one is added."""

    def on_model_change(self) -> None:
        """Before the first steps, and before one at which the model is found with other modules or buffers."""

    def on_epoch_start(self) -> None:
        """After the script's own callbacks."""

    def on_step_start(self) -> None:
        """Before the micro-batches are fetched. Logging, evaluation and saving are over."""

    def on_before_backward(self) -> None:
        """After each forward pass, in sampled steps only."""

    def on_step_end(self) -> None:
        """After the update, and before the script's own callbacks."""

    def on_evaluation_batch(self, batch: object) -> None:
        """In a loop that has no EVAL_BATCH, as the batch is fetched."""

    def on_evaluation_end(self, metrics: dict[str, Any]) -> None:
        """Before the script's own callbacks get these."""

    def on_epoch_end(self) -> None:
        """Before the script's own callbacks."""

    def on_train_end(self) -> None:
        """Before the script's own callbacks."""

    def on_exception(self, error: BaseException) -> None:
        """The call of the loop is ending with this error."""


Plugins = tuple[type[TrainingPlugin], ...]
