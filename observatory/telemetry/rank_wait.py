"""Times how long this rank waits for the others, with no collective of our own. It is how a straggler is found."""

from typing import Any

import torch

from observatory.compat.torch import after_backward
from observatory.core.patching import Call
from observatory.engine.order import Stage
from observatory.engine.training_plugin import TrainingPlugin


class RankWait(TrainingPlugin):
    title = "Timing the wait for other ranks"

    def on_train_start(self) -> None:
        self._timeline = self.run.timeline
        if not self.loop.strategy.is_alone:
            self.wrap(Stage.COLLECTIVE, self._collective, self.train_patches)
        if self.loop.strategy.reduces_in_backward:
            self.wrap(Stage.BACKWARD, self._backward, self.train_patches)

    def _collective(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._timeline.wait(True)
        try:
            return call(*args, **kwargs)
        finally:
            self._timeline.wait(False)

    def _backward(self, call: Call, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.loop.is_last_micro_batch and getattr(loss, "requires_grad", False)):
            return call(loss, *args, **kwargs)
        timeline = self._timeline

        def at_start(gradient: torch.Tensor) -> None:
            # Queued before DDP's own, this runs when the gradients are computed, before their all-reduce is awaited.
            after_backward(lambda: timeline.wait(True))

        with loss.register_hook(at_start):
            result = call(loss, *args, **kwargs)
        timeline.wait(False)
        return result
