"""Keeps a pipeline's moves and calls alive when memory runs short, and hides our offload from its other methods."""

import contextlib
import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from observatory.core.oom import is_oom
from observatory.core.patching import Call
from observatory.integrations.diffusers import components
from observatory.integrations.diffusers.fallback import Fallback
from observatory.integrations.diffusers.loop import PipelinePlugin, PipelineStage
from observatory.integrations.diffusers.offload import release
from observatory.integrations.diffusers.retries import CallRetries, MoveRetries
from observatory.integrations.diffusers.rewind import snapshot_call
from observatory.integrations.diffusers.timer import Peaks

logger = logging.getLogger("observatory")


class PipelineRecovery(PipelinePlugin):
    """If it is turned off, the remedies in force stay on: the pipeline may not fit without them."""

    title = "Recovering a pipeline from running out of memory"

    def on_attach(self) -> None:
        self._fallback = Fallback(self.loop.reference, self.settings, self.loop.report)
        self._offload = self._fallback.offload
        self.wrap(PipelineStage.CALL, self._call)
        self.wrap(PipelineStage.MOVE, self._move)
        self.wrap(PipelineStage.READ_DEVICE, self._device)
        self.wrap(PipelineStage.ACCESS_WEIGHTS, self._without_offload)
        self.loop.hook(PipelineStage.ENABLE_OFFLOAD)  # for on_user_offload
        self.loop.hook(PipelineStage.COMPONENT)  # to know which one has failed

    def on_call_start(self) -> None:
        self._fallback.aim_at(self.loop.device, self.loop.allocator)
        if self._offload.is_stale():
            self._offload.take_off()
            self._offload.put_on()

    def on_user_offload(self) -> None:
        self._fallback.reset()
        release(self.loop.pipe)

    def on_unwatch(self) -> None:
        """What we had offloaded goes back to the device if it fits now, and else stays on the host."""
        if self.loop.pipe is None or not self._fallback.stack.engaged:
            return
        self._fallback.reset()
        try:
            self._offload.put_on()
        except Exception as error:
            if not is_oom(error):
                raise
            for module in components.working(self.loop.pipe).values():
                components.place(module, "cpu")
            logger.warning("Observatory: the pipeline does not fit %s, and is left on the host.", self._offload.device)

    def _call(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        loop, may_retry = self.loop, self.settings.allows("replay")
        self.guarded(lambda: self._fallback.before_call(_size_of((args, kwargs))))
        snapshot = self.guarded(snapshot_call, loop.pipe, loop.device, args, kwargs) if may_retry else None
        retries = CallRetries(loop, self._fallback, snapshot, self.guarded)
        with self._suspending_for_training():
            output = retries.run(partial(call, *args, **kwargs))
            peaks = self.find(Peaks)
            need = peaks.highest - retries.used_before if peaks and peaks.highest else None
            self.guarded(self._fallback.after_call, need, loop.largest_input, retries.cause is None)
            return output

    def _move(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        loop, dtype = self.loop, components.target_of(args, kwargs)[1]
        if self._offload.mode and loop.device == self._offload.device:  # it computes there already
            return self._without_offload(call, dtype=dtype) if dtype or self._offload.is_stale() else loop.pipe
        self.guarded(self._fallback.before_move, loop.device, loop.allocator)
        to_host = partial(call, "cpu", dtype=dtype, silence_dtype_warnings=True)
        with self._suspending_for_training():
            return MoveRetries(loop, self._fallback, to_host, self.guarded).run(partial(call, *args, **kwargs))

    def _device(self, read: Call) -> torch.device:
        """Our offload must not show in it, since generators and latents are made there."""
        if not self.loop.is_busy and self._offload.is_stale():
            return self._offload.device
        device: torch.device = read()
        return self._offload.device if self._offload.is_on else device

    def _without_offload(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not self._offload.is_on:
            return call(*args, **kwargs)
        with self.loop.busy():
            try:
                self.guarded(self._offload.take_off)
                return call(*args, **kwargs)
            finally:
                self.guarded(self._offload.put_on)

    @contextlib.contextmanager
    def _suspending_for_training(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._offload.mode and (self.loop.is_within_training() or components.has_gradients(self.loop.pipe)):
                self.guarded(self._offload.suspend)


def _size_of(argument: object) -> object:
    """Equal for two calls that differ only in their texts, seeds and the values of their tensors and images."""
    if isinstance(argument, list | tuple):
        return [_size_of(item) for item in argument]
    if isinstance(argument, dict):
        return {name: _size_of(value) for name, value in argument.items()}
    if isinstance(argument, int | float):
        return argument
    return type(argument), getattr(argument, "shape", None) or getattr(argument, "size", None)
