"""Keeps a checkpoint with non-finite weights from displacing the last good one."""

from typing import Any

import torch
from torch.nn.parameter import is_lazy

from observatory.compat.torch import is_persistent
from observatory.core.errors import NonFiniteError
from observatory.core.findings import Repeats
from observatory.core.patching import Call
from observatory.core.text import counted, listed
from observatory.engine.order import Stage
from observatory.engine.training_plugin import TrainingPlugin
from observatory.probes.extremes import extremes, has_extremes
from observatory.probes.shards import local_part

_SWITCH = "nonfinite-checkpoints"
ASIDE = "_nonfinite"


class WeightGuard(TrainingPlugin):
    """Such a checkpoint is saved aside rather than not at all, so that every rank still makes the same collectives."""

    title = "The checkpoint guard"
    checks = "weights"

    def on_train_start(self) -> None:
        self._set_aside, self._repeats = False, Repeats()
        self._named_at: int | None = None
        if self.loop.device.type == "xla":
            return
        # Masks and CRF transitions hold -inf on purpose, and a buffer may hold NaN until it is first written.
        self._at_start = {name: extremes(tensor) for name, tensor in self._tensors()}
        self.wrap(Stage.SAVE_CHECKPOINT, self._save_checkpoint, self.train_patches)
        self.wrap(Stage.SAVE_CALLBACKS, self._save_callbacks, self.train_patches)

    def on_train_end(self) -> None:
        if hasattr(self, "_at_start") and self._named_at != self.steps.number and (names := self._spoiled()):
            self._name(names, "The model in memory is not usable. Do not save it over a good one.")

    def on_exception(self, error: BaseException) -> None:
        """The skips that stopped the run may have come after an update that spoiled the weights."""
        if isinstance(error, NonFiniteError):
            self.on_train_end()

    def _tensors(self) -> list[tuple[str, torch.Tensor]]:
        model = self.loop.model
        saves_frozen = not hasattr(model, "peft_config")
        weights = [
            (name, weight)
            for name, weight in model.named_parameters()
            if weight.requires_grad or (saves_frozen and type(weight) is torch.nn.Parameter)  # not a quantized one
        ]
        saved = [
            (f"{path}.{name}".lstrip("."), buffer)
            for path, module in model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if is_persistent(module, name)
        ]
        named = [(name, local_part(tensor)) for name, tensor in (*weights, *saved) if not is_lazy(tensor)]
        return [(name, tensor) for name, tensor in named if has_extremes(tensor)]

    def _spoiled(self) -> list[str]:
        return [name for name, tensor in self._tensors() if self._is_spoiled(name, tensor)]

    def _is_spoiled(self, name: str, tensor: torch.Tensor) -> bool:
        (nan, infinite), (was_nan, was_infinite) = extremes(tensor), self._at_start.get(name, (False, True))
        is_frozen = type(tensor) is torch.nn.Parameter and not tensor.requires_grad  # it may be the log of a count
        return (nan and (tensor.requires_grad or not was_nan)) or (infinite and not (was_infinite or is_frozen))

    def _save_checkpoint(self, call: Call) -> Any:
        loop, names = self.loop, self.guarded(self._spoiled) or []
        if not loop.checkpoints.can_save:  # and one rank may be saving alone, so there is no collective
            if names and self._repeats.speaks():
                self._name(names, "The script is saving them. Keep an earlier checkpoint.")
            return call()
        if loop.strategy.is_true_on_any_shard(bool(names), loop.device):  # saving shards is a collective already
            names = names or ["a shard of another rank"]
        self._set_aside = bool(names) and self.settings.allows(_SWITCH)
        if not self._set_aside:
            if names:
                self._name(names, self.settings.why_not(_SWITCH))
            return call()
        aside = loop.checkpoints.folder(loop.global_step).with_name(ASIDE)
        self._name(names, f"This checkpoint went to {aside}. The earlier ones were not rotated away.")
        with loop.checkpoints.set_aside(aside):
            return call()

    def _save_callbacks(self, call: Call) -> Any:
        return None if self._set_aside else call()  # they would look for the checkpoint in its usual place

    def _name(self, names: list[str], action: str) -> None:
        self._named_at = self.steps.number
        message = f"{counted(len(names), 'tensor')} of the model held NaN or infinity: {listed(names)}."
        self.report("nonfinite-weights", message, action, tensors=names[:20])
