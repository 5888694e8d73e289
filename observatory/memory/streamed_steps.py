"""The stages of a step that must know of weights on the host: clipping, resuming, evaluating, and the work of DDP."""

import contextlib
from collections.abc import Collection
from typing import Any

import torch

from observatory.core.errors import ObservatoryError
from observatory.core.isolation import user_call
from observatory.core.patching import Call
from observatory.engine.order import Stage
from observatory.engine.training_plugin import TrainingPlugin
from observatory.memory.remedies import host_gradients
from observatory.memory.remedies.streaming import Streamer


class StreamedSteps(TrainingPlugin):
    title = "Stepping with streamed weights"
    in_evaluation = True

    def on_attach(self) -> None:
        if self.loop.device.type != "cpu":
            self.wrap(Stage.CLIP, self._clip)
            self.wrap(Stage.LOAD_OPTIMIZER, self._load_optimizer)
            self.wrap(Stage.EVAL_BATCH, self._eval_batch)

    def on_train_start(self) -> None:
        # Also after a Ctrl-C or an error. Not in `on_exception`, since oom-fatal has yet to see what holds the memory.
        model = self.loop.model
        self.patches.on_undo(lambda: self.guarded(_leave, model))

    def on_train_end(self) -> None:
        _leave(self.loop.model)

    def _eval_batch(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """A loss may use a weight outside the model's call."""
        streamer = Streamer.of(self.loop.model)
        with streamer.computing() if streamer else contextlib.nullcontext():
            return call(*args, **kwargs)

    def _clip(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if streamer := Streamer.of(self.loop.model):
            return self._clip_streamed(streamer, *args, **kwargs)
        return call(*args, **kwargs)

    def _clip_streamed(self, streamer: Streamer, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        self.loop.unscale_gradients()
        weights = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        return host_gradients.clip(weights, max_norm, float(norm_type), streamer.device)

    def _load_optimizer(self, call: Call) -> Any:
        return self.loop.checkpoints.read_to_host(call) if Streamer.of(self.loop.model) else call()


class StreamedRanks(TrainingPlugin):
    """DDP takes no model on two kinds of device, so the gradients are averaged here, once a step."""

    title = "Averaging streamed gradients"
    _has_ended = False

    def error_without(self, plugins: Collection[str]) -> ObservatoryError | None:
        """The timer's phase tells when the gradients are whole."""
        if self._has_ended or not {"StreamedRanks", "StepTimer"} & {*plugins}:
            return None
        if self.loop.strategy.is_alone or not Streamer.of(self.loop.model):
            return None
        return ObservatoryError(
            "After a fault in Observatory (see its probe-failed finding) the gradients of the streamed weights can no "
            "longer be averaged, and the ranks would train apart. Train on one rank, or shard the model with FSDP."
        )

    def on_train_start(self) -> None:
        self._is_due = False
        if self.loop.strategy.is_alone or not Streamer.of(self.loop.model):
            self.mute("on_step_start")
            return
        for stage in (Stage.CLIP, Stage.PRE_OPTIMIZER_CALLBACKS):
            self.wrap(stage, self._after_averaging, self.train_patches)

    def on_step_start(self) -> None:
        self._is_due = True

    def on_train_end(self) -> None:
        self._has_ended = True

    def _after_averaging(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_due and self.run.timeline.phase == "other":  # not the user's own clipping within a micro-batch
            self._is_due = False
            weights = [weight for weight in self.loop.model.parameters() if weight.requires_grad]
            user_call(host_gradients.average, weights, self.loop.device)  # without it the ranks would drift apart
        return call(*args, **kwargs)


def _leave(model: torch.nn.Module) -> None:
    if streamer := Streamer.of(model):
        streamer.leave()
