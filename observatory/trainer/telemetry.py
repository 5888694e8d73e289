"""Hooks the calls that make up a step, to time them and to count what passes through."""

import functools
from time import perf_counter
from typing import Any

import torch

from observatory.core.patching import Call
from observatory.probes import batches, flops
from observatory.probes.scalars import Scalars
from observatory.trainer import adapter
from observatory.trainer.meter import LOSS_PREFIX
from observatory.trainer.part import Part

_HOOK_ID = -1  # torch's own count from 0


class Telemetry(Part):
    title = "Telemetry"
    depth = 60
    in_evaluation = True

    def attach(self) -> None:
        trainer, wrap = self.trainer, self.patches.wrap
        self._timeline, self._meter, self._probe = self.session.run.timeline, self.session.meter, self.session.run.probe
        self._losses: dict[str, Any] = {}
        self._describe_inputs()
        self._count(self.session.missed_batch().get("inputs"), self._meter.aside_scalars)
        wrap(trainer, "prediction_step", self._prediction_step, takes=2)
        for event in ("on_evaluate", "on_predict"):
            wrap(trainer.callback_handler, event, self._on_metrics, takes=4)
        if self.session.kind == "train":
            wrap(trainer, "get_batch_samples", functools.partial(self._in_phase, "data"))
            wrap(trainer, "training_step", self._training_step, takes=2)
            wrap(trainer.accelerator, "backward", self._backward)
            wrap(trainer.accelerator, "clip_grad_norm_", self._clip_grad_norm)
            wrap(trainer, "log", functools.partial(self._in_phase, "log"))
            wrap(trainer, "_save_checkpoint", self._save_checkpoint)
            wrap(trainer.callback_handler, "on_save", functools.partial(self._in_phase, "save"))

    def begin(self) -> None:
        self._describe_inputs()
        self._meter.mfu_seconds_per_token = self._probe("MFU", self._seconds_per_token)
        self._optimizer = adapter.torch_optimizer(self.trainer)
        self.loop_patches.wrap(self.trainer.optimizer, "step", self._optimizer_step)

    def step_end(self) -> None:
        self._meter.updated(self.trainer.state.global_step, self.session.ledger.epochs)

    def end_pass(self) -> None:
        self._timeline.enter("other")

    def _describe_inputs(self) -> None:
        model = self.trainer.model
        config = getattr(model, "config", None)
        pad, end = getattr(config, "pad_token_id", None), getattr(config, "eos_token_id", None)
        # Where padding shares its id with the end of text, only a mask can tell them apart.
        self._pad_id = pad if isinstance(pad, int) and pad not in (end if isinstance(end, list) else [end]) else None
        self._main_input = getattr(model, "main_input_name", "input_ids")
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

    def _in_phase(self, phase: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        timeline = self._timeline
        if timeline.phase == "recovery" or (
            phase == "data" and self.session.began and self.session.ledger.pass_is_over
        ):
            return call(*args, **kwargs)
        previous = timeline.enter(phase)
        try:
            return call(*args, **kwargs)
        except BaseException:
            timeline.note_failure()
            raise
        finally:
            timeline.enter(previous)

    def _training_step(self, call: Call, model: Any, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Only for the length of the call, so that no copy or pickle of the model carries the hook. A model compiled
        # in place would trace it.
        hooks = model._forward_hooks if isinstance(model, torch.nn.Module) and not model._compiled_call_impl else {}
        hooks[_HOOK_ID] = self._forward_ended
        self._probe("Counting samples and tokens", self._count, inputs, self._meter.scalars)
        self._timeline.enter("forward")
        try:
            loss = call(model, inputs, *args, **kwargs)
        except BaseException:
            self._timeline.note_failure()
            raise
        finally:
            self._timeline.enter("other")
            hooks.pop(_HOOK_ID, None)
        self._probe("Reading losses", self._add_losses, loss)
        return loss

    def _backward(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._timeline.phase == "forward":  # and it lasts until training_step ends
            self._timeline.enter("backward")
        return call(*args, **kwargs)

    def _forward_ended(self, module: object, inputs: object, output: object) -> None:
        if self._timeline.phase == "forward":
            self._losses = self._probe("Reading losses", batches.other_losses, output, self._replicas) or {}

    def _count(self, inputs: object, scalars: Scalars) -> None:
        scalars.add("samples", batches.samples_of(inputs, self._main_input))
        for tokens, positions in batches.tokens_of(inputs, self._pad_id):
            scalars.add("tokens", tokens)
            scalars.add("positions", positions)

    def _add_losses(self, loss: object) -> None:
        scalars, losses, self._losses = self._meter.scalars, self._losses, {}
        scalars.add("loss", loss)
        for name, value in losses.items():
            scalars.add(LOSS_PREFIX + name, value)
            scalars.add(f"count:{LOSS_PREFIX}{name}", 1)

    def _clip_grad_norm(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._timeline.phase in ("forward", "backward", "recovery"):  # the user's own clipping, perhaps of a part
            return call(*args, **kwargs)
        self._meter.grad_norm = self._in_phase("optimizer", call, *args, **kwargs)
        return self._meter.grad_norm

    def _optimizer_step(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._probe("Reading the learning rate", self._add_learning_rate)
        return self._in_phase("optimizer", call, *args, **kwargs)

    def _add_learning_rate(self) -> None:
        rate = self._optimizer.param_groups[0].get("lr")
        self._meter.scalars.add("learning_rate", rate.clone() if isinstance(rate, torch.Tensor) else rate)

    def _save_checkpoint(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        with self._meter.interval("save", "save"):
            return call(*args, **kwargs)

    def _prediction_step(self, call: Call, model: Any, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._timeline.progressed = perf_counter()
        self._probe("Counting samples and tokens", self._count, inputs, self._meter.aside_scalars)
        return call(model, inputs, *args, **kwargs)

    def _on_metrics(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        metrics = kwargs.get("metrics", args[-1])
        if self._meter.aside and isinstance(metrics, dict):
            numbers = {str(name): float(value) for name, value in metrics.items() if isinstance(value, int | float)}
            self._meter.aside.values |= {name: value for name, value in numbers.items() if name != "epoch"}
        return call(*args, **kwargs)
