"""Times how long this rank waits for the others, with no collective of our own. It is how a straggler is found."""

from typing import Any

import torch

from observatory.core.patching import Call
from observatory.distributed import ddp
from observatory.integrations.transformers.part import Part


class Waiting(Part):
    title = "Timing the wait for other ranks"
    depth = 8

    def begin(self) -> None:
        trainer, wrap = self.trainer, self.loop_patches.wrap
        if trainer.args.world_size == 1:
            return
        self._timeline = self.session.run.timeline
        for name in ("gather", "reduce"):  # counting the labels of a window is such a call
            wrap(trainer.accelerator, name, self._collective)
        if wrapper := ddp.find_wrapper(trainer.model_wrapped):
            wrap(wrapper, "_sync_buffers", self._collective)
            wrap(trainer.accelerator, "backward", self._backward, takes=1)

    def _collective(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._timeline.wait(True)
        try:
            return call(*args, **kwargs)
        finally:
            self._timeline.wait(False)

    def _backward(self, call: Call, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.trainer.accelerator.sync_gradients and getattr(loss, "requires_grad", False)):
            return call(loss, *args, **kwargs)
        timeline = self._timeline

        def at_start(gradient: torch.Tensor) -> None:
            # Queued before DDP's own, this runs when the gradients are computed, before their all-reduce is awaited.
            torch.autograd.Variable._execution_engine.queue_callback(lambda: timeline.wait(True))

        with loss.register_hook(at_start):
            result = call(loss, *args, **kwargs)
        timeline.wait(False)
        return result
