"""Packed sequences that see each other. The proof is the mask that an attention layer really gets."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from observatory.compat.architectures import attention_kernel
from observatory.compat.torch import uncompiled
from observatory.core.authorship import LIBRARIES, is_library_code
from observatory.core.patching import Call, Patches
from observatory.data.checks.check import UNCHANGED, DataCheck
from observatory.data.checks.tokens import host_matrix
from observatory.engine.rows import HostBatch
from observatory.probes.scalars import AsyncFlag

_NAMES = ("position_ids", "attention_mask")
_MOST_STEPS = 4  # in which the model is watched. A batch may be read a step ahead, and not each is packed.
_LAST_START = 2  # RoBERTa counts positions from there


class PackedRows(DataCheck):
    title = "Checking packed rows"

    def on_attach(self) -> None:
        super().on_attach()
        self._watching, self._steps_left = Patches(), _MOST_STEPS
        self.patches.on_undo(self._watching.undo)
        self._borders: torch.Tensor | None = None  # of the forward pass under way
        self._leaks: list[AsyncFlag | bool] = []

    def on_batch(self, batch: HostBatch) -> None:
        data = batch.data if isinstance(batch.data, Mapping) else {}
        given = {name: host_matrix(data.get(name)) for name in _NAMES}
        if (borders := _borders(given)) is not None and borders.any():
            self.finish()
            self._watch_model()
        elif given["position_ids"] is None and (borders is None or batch.position > _MOST_STEPS):
            self.finish()

    def _watch_model(self) -> None:
        is_compiled = any(uncompiled(each) is not each for each in self.loop.wrapped_model.modules())
        if not is_compiled and self.loop.strategy.replicas == 1 and (found := _body_and_attention(self.loop.model)):
            self._signature = inspect.signature(found[1].forward)
            self._watching.hook(found[0], "forward", self._body)
            self._watching.hook(found[1], "forward", self._attention)
            self.listen_at_every_step("on_step_end")

    def on_train_start(self) -> None:
        if self.is_listening:
            self.mute("on_step_end")

    def _body(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._borders = None if torch.compiler.is_compiling() else self.guarded(_borders, kwargs)
        try:
            return call(*args, **kwargs)
        finally:
            self._borders = None

    def _attention(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._borders is not None and len(self._leaks) < _MOST_STEPS:
            self.guarded(self._note, self._borders, args, kwargs)
        return call(*args, **kwargs)

    def _note(self, borders: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(self._signature.parameters, args, strict=False)) | kwargs
        if given.get("cu_seqlens") is None and (leaks := _leaks(borders, given.get("attention_mask"))) is not None:
            self._leaks.append(AsyncFlag(leaks) if leaks.device == self.run.timeline.device else bool(leaks))

    def on_step_end(self) -> None:
        self._steps_left -= 1
        flags = [each for each in self._leaks if isinstance(each, bool) or each.arrived()]
        leaks = any(each if isinstance(each, bool) else each.read() for each in flags)
        if leaks or self._steps_left <= 0:
            self._watching.undo()
            if leaks or len(flags) == len(self._leaks):
                self._leaks = []
                self.mute("on_step_end")
        if leaks:
            message = "Rows hold several sequences, and the attention layers get no mask that keeps them apart."
            self.report("packed-rows-attend", f"{message} Each sequence sees those before it.", UNCHANGED)


def _borders(inputs: Mapping[str, Any]) -> torch.Tensor | None:
    """For each token but the first of a row: whether it begins a further sequence."""
    positions, mask = (each if _is_matrix(each := inputs.get(name)) else None for name in _NAMES)
    borders = None if mask is None else mask[:, 1:] != mask[:, :-1]  # a mask may number the sequences
    if positions is not None and (mask is None or mask.shape == positions.shape):
        rises = positions.diff() == 1
        restarts = (positions.diff() < 0) & (positions[:, 1:] <= _LAST_START)
        restarts &= rises.roll(1, 1) & rises.roll(-1, 1)  # padding has no rising positions
        borders = restarts if borders is None else borders | restarts
    return borders if mask is None or borders is None else borders & (mask[:, 1:] > 0) & (mask[:, :-1] > 0)


def _is_matrix(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() == 2 and not value.is_floating_point()


def _leaks(borders: torch.Tensor, mask: object) -> torch.Tensor | None:
    """Whether a sequence's first token is let see the token before it, as it is itself. None if that is not told."""
    if mask is None:
        return borders.any()
    width = borders.size(1) + 1
    if not isinstance(mask, torch.Tensor) or mask.dim() != 4 or mask.size(2) not in (1, width) or mask.size(3) < width:
        return None
    if len(borders) != 1 and len(mask) not in (1, len(borders)):
        return None
    square = mask[:, 0, :, :width].expand(-1, width, -1)
    return (borders.to(mask.device) & (square.diagonal(-1, 1, 2) == square.diagonal(0, 1, 2)[:, 1:])).any()


def _body_and_attention(model: nn.Module) -> tuple[nn.Module, nn.Module] | None:
    """The last of transformers' own attention layers, and the model around it. Other kernels find borders unseen."""
    modules = dict(model.named_modules())
    name = next((name for name in reversed(modules) if _is_attention(name, modules[name])), "")
    attention = modules[name]
    while name:
        if hasattr(body := modules[name := name.rpartition(".")[0]], "get_input_embeddings"):
            return (body, attention) if attention_kernel(body) in ("eager", "sdpa") else None
    return None


def _is_attention(name: str, module: nn.Module) -> bool:
    if not type(module).__name__.endswith("Attention") or "cross" in name or "encoder_attn" in name:
        return False
    is_stock = is_library_code(module.forward, LIBRARIES | {"kernels"})
    return is_stock and "attention_mask" in inspect.signature(module.forward).parameters
