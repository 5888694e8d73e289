"""The parts of a step that must know of weights on the host: clipping, resuming, evaluating, and the work of DDP."""

import contextlib
from typing import Any

import torch

from observatory.core.patching import Call
from observatory.integrations.transformers import adapter
from observatory.integrations.transformers.part import Part
from observatory.memory.remedies import host_gradients
from observatory.memory.remedies.streaming import Streamer


class StreamedSteps(Part):
    title = "Stepping with streamed weights"
    depth = 3
    in_evaluation = True

    def attach(self) -> None:
        if self.trainer.args.device.type != "cpu":
            self.patches.wrap(self.trainer.accelerator, "clip_grad_norm_", self._clip_grad_norm, takes=2)
            self.patches.wrap(self.trainer, "_load_optimizer_and_scheduler", self._load_optimizer)
            self.patches.wrap(self.trainer, "prediction_step", self._prediction_step)

    def begin(self) -> None:
        # Also after a Ctrl-C or an error. Not in `fail`, since oom-fatal has yet to see what holds the memory.
        self.patches.on_undo(lambda: self.trainer and self.session.guarded(self, self.finish))

    def finish(self) -> None:
        if streamer := Streamer.of(self.trainer.model):
            streamer.leave()

    def _prediction_step(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """A loss may use a weight outside the model's call."""
        streamer = Streamer.of(self.trainer.model)
        with streamer.computing() if streamer else contextlib.nullcontext():
            return call(*args, **kwargs)

    def _clip_grad_norm(self, call: Call, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if streamer := Streamer.of(self.trainer.model):
            return self._clip_streamed(streamer, parameters, *args, **kwargs)
        return call(parameters, *args, **kwargs)

    def _clip_streamed(self, streamer: Streamer, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        self.trainer.accelerator.unscale_gradients()
        weights = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        return host_gradients.clip(weights, max_norm, float(norm_type), streamer.device)

    def _load_optimizer(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if Streamer.of(self.trainer.model):
            return adapter.loading_to_host(call, *args, **kwargs)
        return call(*args, **kwargs)


class StreamedRanks(Part):
    """DDP takes no model on two kinds of device, so the gradients are averaged here, once a step."""

    title = "Averaging streamed gradients"
    depth = 65

    def attach(self) -> None:
        self._is_due = False
        if self.trainer.args.world_size > 1:
            self.patches.wrap(self.trainer.accelerator, "prepare_model", self._prepare_model, takes=1)

    def _prepare_model(self, call: Call, model: Any, *args: Any, **kwargs: Any) -> Any:
        if streamer := Streamer.of(model):
            if not kwargs.get("evaluation_mode"):
                host_gradients.broadcast(model, streamer.device)
            kwargs["evaluation_mode"] = True  # which only leaves the wrapper out
        return call(model, *args, **kwargs)

    def begin(self) -> None:
        if self.trainer.args.world_size > 1 and Streamer.of(self.trainer.model):
            self.loop_patches.wrap(self.trainer.accelerator, "clip_grad_norm_", self._after_averaging)
            self.loop_patches.wrap(self.trainer.callback_handler, "on_pre_optimizer_step", self._after_averaging)
        else:
            self.session.stop_telling(self, "boundary")

    def boundary(self) -> None:
        self._is_due = True

    def _after_averaging(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_due and self.session.run.timeline.phase == "other":  # not the user's own clipping in mid-window
            self._is_due = False
            weights = [weight for weight in self.trainer.model.parameters() if weight.requires_grad]
            host_gradients.average(weights, self.trainer.args.device)
        return call(*args, **kwargs)
