"""Books the time of a step to its phases, and notes its loss, gradient norm, learning rate, samples and tokens."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch

from observatory.core.patching import Call, Patches
from observatory.core.signatures import UnexpectedTarget
from observatory.engine.order import Stage
from observatory.engine.training_plugin import TrainingPlugin
from observatory.probes import flops
from observatory.runtime.worker import TICK
from observatory.telemetry.further_losses import FurtherLosses

COUNTING = "Counting samples and tokens"


class StepTimer(TrainingPlugin):
    title = "Timing the steps"

    def on_attach(self) -> None:
        self._timeline, self._meter, self._nudge_at = self.run.timeline, self.steps.meter, 0.0
        self._losses = FurtherLosses(self.run, self.loop.strategy.replicas)

    def on_train_start(self) -> None:
        self._counter, self._has_callback_before_update = self.loop.batch_counter(), False
        self._meter.peak_seconds_per_token = self.run.probe("MFU", self._peak_seconds_per_token)
        self._time(Stage.MICRO_BATCH, self._micro_batch, self.train_patches)
        self._time(Stage.BACKWARD, self._backward, self.train_patches)
        self._time(Stage.UPDATE_IN_BACKWARD, functools.partial(self._timeline.during, "optimizer"), self.train_patches)
        if not self.loop.updates_in_backward:  # the loop's norm is then that of no gradients
            self._time(Stage.CLIP, self._clip, self.train_patches)

    def on_optimizer_change(self) -> None:
        self._time(Stage.OPTIMIZER_STEP, self._optimizer_step, self.optimizer_patches)

    def on_user_callback(self, stage: Stage) -> None:
        if stage is Stage.PRE_OPTIMIZER_CALLBACKS:
            self._has_callback_before_update = True
            self.wrap(stage, self._keeping_the_norm, self.train_patches)

    def on_epoch_end(self) -> None:
        self._timeline.enter("other")

    def _time(self, stage: Stage, wrapper: Call, within: Patches) -> None:
        """One stage that cannot be hooked leaves the others timed."""
        try:
            self.wrap(stage, wrapper, within)
        except UnexpectedTarget as error:
            self.loop.report_fault(f"Timing {stage.name.lower().replace('_', ' ')}", error)

    def _peak_seconds_per_token(self) -> float | None:
        loop, peak = self.loop, self.run.settings.peak_flops
        is_half = loop.uses_autocast or all(weight.itemsize == 2 for weight in loop.model.parameters())
        if peak is None and loop.device.type == "cuda" and is_half:
            peak = flops.peak_flops(torch.cuda.get_device_name(loop.device))
        if peak is None or loop.strategy.is_sharded or loop.is_model_parallel:
            return None
        per_token = flops.flops_per_token(loop.model)
        return per_token and per_token / (peak * loop.strategy.replicas)

    def _micro_batch(self, call: Call, batch: Any) -> Any:
        timeline, work, uncounted = self._timeline, self._meter.work, None
        if timeline.device and isinstance(batch, Mapping):
            uncounted = dict(batch)  # counting launches kernels, so it comes after. The step may pop a key.
        else:
            self.run.probe(COUNTING, self._counter.count, batch, work)
        # A hook makes torch call the model by a slower way, so one that has no further losses is only sampled.
        if listens := self.steps.is_sampled or self._losses.were_seen:
            self._losses.listen_to(self.loop.wrapped_model)
        timeline.enter("forward")
        try:
            loss = call(batch)
        except BaseException:
            timeline.note_failure()
            raise
        finally:
            timeline.enter("other")
            further = self._losses.stop_listening() if listens else ()
        # The device has the backward pass before it, so until the loop waits for that the host's time is free.
        self.steps.tracker.waiting += 1
        work.add("loss", loss)
        if uncounted:
            self.run.probe(COUNTING, self._counter.count, uncounted, work)
        for name, value in further:
            work.add_value(name, value)
        self._nudge()
        return loss

    def _nudge(self) -> None:
        if self._timeline.device and self._timeline.progressed >= self._nudge_at:
            self._nudge_at = self._timeline.progressed + TICK
            self.run.worker.nudge()

    def _backward(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._timeline.phase == "forward":  # and it lasts until the micro-batch ends
            self._timeline.enter("backward")
        return call(*args, **kwargs)

    def _clip(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        timeline = self._timeline
        if timeline.phase not in ("other", "optimizer"):  # the user's own clipping, perhaps of a part
            return call(*args, **kwargs)
        timeline.enter("optimizer")
        if (norm := call(*args, **kwargs)) is not None:
            self._meter.grad_norm = norm
        if self._has_callback_before_update or not self.steps.in_step or timeline.phase != "optimizer":
            timeline.enter("other")
        return norm

    def _keeping_the_norm(self, call: Call) -> Any:
        """A callback may clip once more, and perhaps only a part."""
        norm, result = self._meter.grad_norm, call()
        if norm is not None:
            self._meter.grad_norm = norm
        return result

    def _optimizer_step(self, call: Call) -> Any:
        timeline = self._timeline
        with contextlib.suppress(AttributeError, LookupError, TypeError):  # a wrapper may have no groups
            self._meter.work.add("learning_rate", self.loop.torch_optimizer.param_groups[0]["lr"])
        if (after := timeline.phase) == "optimizer":  # since the clipping
            after = "other"
        elif after != "recovery":
            timeline.enter("optimizer")
        try:
            return call()
        except BaseException:
            timeline.note_failure()
            raise
        finally:
            timeline.enter(after)
