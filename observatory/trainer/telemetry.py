"""Hooks the calls that make up a step, to time them and to count what passes through."""

import functools
from collections.abc import Mapping
from time import perf_counter
from typing import Any

import torch

from observatory.core.patching import Call
from observatory.probes import batches, flops
from observatory.probes.outputs import OutputHook
from observatory.runtime.worker import TICK
from observatory.trainer import adapter
from observatory.trainer.part import Part

_COUNTING = "Counting samples and tokens"


class Telemetry(Part):
    title = "Telemetry"
    depth = 60
    in_evaluation = True

    def attach(self) -> None:
        trainer, wrap = self.trainer, self.patches.wrap
        self._timeline, self._meter, self._probe = self.session.run.timeline, self.session.meter, self.session.run.probe
        self._losses: list[tuple[str, Any]] = []
        self._has_losses, self._nudge_at, self._pauses_after_clipping = False, 0.0, True
        self._output_hook = OutputHook(self._forward_ended)
        self._describe_inputs()
        self._count_aside(self.session.missed_batch().get("inputs"))
        wrap(trainer, "prediction_step", self._prediction_step, takes=2)
        for event in ("on_evaluate", "on_predict"):
            wrap(trainer.callback_handler, event, self._on_metrics, takes=4)
        if self.session.kind == "train":
            wrap(trainer, "training_step", self._training_step, takes=2)
            wrap(trainer.accelerator, "backward", self._backward)
            self._hook_clipping()
            wrap(trainer, "log", functools.partial(self._timeline.during, "log"))
            wrap(trainer, "_save_checkpoint", self._save_checkpoint)
            wrap(trainer.callback_handler, "on_save", self._on_save)

    def _hook_clipping(self) -> None:
        trainer = self.trainer
        if adapter.updates_in_backward(trainer.args):  # Trainer's norm is then that of no gradients
            return
        self.patches.wrap(trainer.accelerator, "clip_grad_norm_", self._clip_grad_norm)
        if hasattr(trainer, "_mixed_mesh_grad_norm"):  # for sharded weights beside whole ones, as with LoRA
            self.patches.wrap(trainer, "_mixed_mesh_grad_norm", self._clip_grad_norm)

    def begin(self) -> None:
        self._describe_inputs()
        self._meter.peak_seconds_per_token = self._probe("MFU", self._seconds_per_token)
        self._pauses_after_clipping = adapter.has_callback_before_update(self.trainer)
        if self._pauses_after_clipping:
            self.loop_patches.wrap(self.trainer.callback_handler, "on_pre_optimizer_step", self._keeping_the_norm)
        if self.trainer.is_deepspeed_enabled:  # whose update is a part of accelerate's backward()
            update = functools.partial(self._timeline.during, "optimizer")
            self.loop_patches.wrap(self.trainer.model_wrapped, "step", update)

    def hook_optimizer(self) -> None:
        self._optimizer = adapter.torch_optimizer(self.trainer)
        self.optimizer_patches.wrap(self.trainer.optimizer, "step", self._optimizer_step)

    def end_pass(self) -> None:
        self._timeline.enter("other")

    def _describe_inputs(self) -> None:
        model = self.trainer.model
        config = getattr(model, "config", None)
        pad, end = getattr(config, "pad_token_id", None), getattr(config, "eos_token_id", None)
        # Where padding shares its id with the end of text, only a mask can tell them apart.
        pad = pad if isinstance(pad, int) and pad not in (end if isinstance(end, list) else [end]) else None
        filler = getattr(self.trainer.data_collator, "pad_token_id", None)
        main_input = getattr(model, "main_input_name", "input_ids")
        self._counter = batches.BatchCounter(main_input, pad, filler if isinstance(filler, int) else None)
        self._replicas = max(self.trainer.args.n_gpu, 1)

    def _seconds_per_token(self) -> float | None:
        trainer, device = self.trainer, self.session.run.device
        peak = self.session.run.settings.peak_flops
        half = trainer.args.bf16 or trainer.args.fp16 or all(p.itemsize == 2 for p in trainer.model.parameters())
        if peak is None and device.type == "cuda" and half:
            peak = flops.peak_flops(torch.cuda.get_device_name(device))
        if peak is None or adapter.is_sharded(trainer) or trainer.is_model_parallel:
            return None
        per_token = flops.flops_per_token(trainer.model)
        return per_token and per_token / (peak * self._replicas)

    def _training_step(self, call: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        timeline, session, meter = self._timeline, self.session, self._meter
        if not session.began:
            return call(model, inputs, *args, **kwargs)
        # Counting tokens launches kernels, so on a device it waits. A copy, since compute_loss may pop a key.
        if not (uncounted := dict(inputs) if timeline.device and isinstance(inputs, Mapping) else None):
            self._probe(_COUNTING, self._counter.count, inputs, meter.work)
        # A hook makes torch call the model by a slower way, so one that has no further losses is only sampled.
        hooks = self._output_hook.put_on(model) if session.is_sampled or self._has_losses else None
        timeline.enter("forward")
        try:
            loss = call(model, inputs, *args, **kwargs)
        except BaseException:
            timeline.note_failure()
            self._losses = []
            raise
        finally:
            timeline.enter("other")
            if hooks:
                OutputHook.take_off(hooks)
        session.ledger.waiting += 1
        meter.work.add("loss", loss)
        if hooks is not None or uncounted or timeline.device:
            self._while_the_device_works(uncounted)
        return loss

    def _backward(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._timeline.phase == "forward":  # and it lasts until training_step ends
            self._timeline.enter("backward")
        if self.session.is_sampled and self.session.began:
            self.session.before_backward()
        return call(*args, **kwargs)

    def _forward_ended(self, module: object, inputs: object, output: object) -> None:
        if self._timeline.phase == "forward" and torch.is_grad_enabled():  # not a teacher's pass, or a trial's
            self._losses += (self._probe("Reading losses", batches.other_losses, output, self._replicas) or {}).items()

    def _while_the_device_works(self, uncounted: object) -> None:
        """It has the backward pass before it, which Trainer waits for next. Until then the host's time is free."""
        if uncounted:
            self._probe(_COUNTING, self._counter.count, uncounted, self._meter.work)
        losses, self._losses = self._losses, []
        self._has_losses |= bool(losses)
        for name, value in losses:
            self._meter.work.add_value(name, value)
        if self._timeline.device and self._timeline.progressed >= self._nudge_at:
            self._nudge_at = self._timeline.progressed + TICK
            self.session.run.worker.nudge()

    def _clip_grad_norm(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        timeline = self._timeline
        if timeline.phase not in ("other", "optimizer"):  # the user's own clipping, perhaps of a part
            return call(*args, **kwargs)
        timeline.enter("optimizer")
        norm = self._meter.grad_norm = call(*args, **kwargs)
        if self._pauses_after_clipping or timeline.phase == "recovery" or not self.session.in_step:
            timeline.enter("other")
        return norm

    def _keeping_the_norm(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """A callback may clip once more, and perhaps only a part."""
        norm = self._meter.grad_norm
        control = call(*args, **kwargs)
        if norm is not None:
            self._meter.grad_norm = norm
        return control

    def _optimizer_step(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        timeline = self._timeline
        for group in getattr(self._optimizer, "param_groups", ()):
            self._meter.work.add("learning_rate", group.get("lr"))
            break
        if timeline.phase != "optimizer":
            return timeline.during("optimizer", call, *args, **kwargs)
        result = call(*args, **kwargs)
        timeline.enter("other")
        return result

    def _save_checkpoint(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """What callbacks do in on_save, such as an upload, belongs to the checkpoint."""
        with self._meter.interval("save", "save", stays_open=not self.session.in_step):
            return call(*args, **kwargs)

    def _on_save(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._timeline.during("save", call, *args, **kwargs)
        finally:
            self._meter.end_open_interval()

    def _prediction_step(self, call: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._timeline.progressed = perf_counter()
        self._probe(_COUNTING, self._count_aside, inputs)
        return call(model, inputs, *args, **kwargs)

    def _count_aside(self, inputs: object) -> None:
        if aside := self._meter.aside:
            self._counter.count(inputs, aside)

    def _on_metrics(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        metrics = kwargs["metrics"] if "metrics" in kwargs else args[-1]
        if self._meter.aside and isinstance(metrics, dict):
            for name, value in metrics.items():
                if isinstance(value, int | float) and name != "epoch":
                    self._meter.aside.set_metric(str(name), value)
        return call(*args, **kwargs)
