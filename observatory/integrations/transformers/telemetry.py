"""Times what goes on around the steps, and counts what an evaluation sees."""

import functools
from time import perf_counter
from typing import Any

import torch

from observatory.core.patching import Call
from observatory.integrations.transformers import adapter
from observatory.integrations.transformers.counting import COUNTING, counter_for
from observatory.integrations.transformers.part import Part
from observatory.probes import flops


class Telemetry(Part):
    title = "Telemetry"
    depth = 60
    in_evaluation = True

    def attach(self) -> None:
        trainer, wrap = self.trainer, self.patches.wrap
        self._timeline, self._meter, self._probe = self.session.run.timeline, self.session.meter, self.session.run.probe
        self._counter = counter_for(trainer)
        self._count_aside(self.session.missed_batch().get("inputs"))
        wrap(trainer, "prediction_step", self._prediction_step, takes=2)
        for event in ("on_evaluate", "on_predict"):
            wrap(trainer.callback_handler, event, self._on_metrics, takes=4)
        if self.session.kind == "train":
            wrap(trainer, "log", functools.partial(self._timeline.during, "log"))
            wrap(trainer, "_save_checkpoint", self._save_checkpoint)
            wrap(trainer.callback_handler, "on_save", self._on_save)

    def begin(self) -> None:
        self._counter = counter_for(self.trainer)
        self._meter.peak_seconds_per_token = self._probe("MFU", self._seconds_per_token)
        if self.trainer.is_deepspeed_enabled:  # whose update is a part of accelerate's backward()
            update = functools.partial(self._timeline.during, "optimizer")
            self.loop_patches.wrap(self.trainer.model_wrapped, "step", update)

    def expect_handler(self, event: str) -> None:
        if event == "on_pre_optimizer_step":
            self.loop_patches.wrap(self.trainer.callback_handler, event, self._keeping_the_norm)

    def end_pass(self) -> None:
        self._timeline.enter("other")

    def _seconds_per_token(self) -> float | None:
        trainer, device = self.trainer, self.session.run.device
        peak = self.session.run.settings.peak_flops
        half = trainer.args.bf16 or trainer.args.fp16 or all(p.itemsize == 2 for p in trainer.model.parameters())
        if peak is None and device.type == "cuda" and half:
            peak = flops.peak_flops(torch.cuda.get_device_name(device))
        if peak is None or adapter.is_sharded(trainer) or trainer.is_model_parallel:
            return None
        per_token = flops.flops_per_token(trainer.model)
        return per_token and per_token / (peak * max(trainer.args.n_gpu, 1))

    def _keeping_the_norm(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """A callback may clip once more, and perhaps only a part."""
        norm = self._meter.grad_norm
        control = call(*args, **kwargs)
        if norm is not None:
            self._meter.grad_norm = norm
        return control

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
        self._probe(COUNTING, self._count_aside, inputs)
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
