"""Keeps a checkpoint with non-finite weights from displacing the last good one."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parameter import is_lazy

from observatory.core import signatures
from observatory.core.errors import NonFiniteError
from observatory.core.patching import Call, Patches
from observatory.core.text import counted, listed
from observatory.integrations.transformers import adapter
from observatory.integrations.transformers.part import Part
from observatory.probes.extremes import extremes, has_extremes
from observatory.probes.shards import own_part

_SWITCH = "nonfinite-checkpoints"
ASIDE = "_nonfinite"
_BEST = ("best_metric", "best_model_checkpoint", "best_global_step")


class WeightGuard(Part):
    """Such a checkpoint is saved aside rather than not at all, so that every rank still makes the same collectives."""

    title = "The checkpoint guard"
    checks = "weights"
    depth = 85

    def begin(self) -> None:
        self._set_aside = False
        self._named_at: int | None = None
        self._earlier_best: tuple[int, dict[str, Any]] | None = None  # with the step of the evaluation that followed it
        if self.trainer.args.device.type == "xla":
            return
        # Masks and CRF transitions hold -inf on purpose, and a buffer may hold NaN until it is first written.
        self._at_start = {name: extremes(tensor) for name, tensor in self._tensors()}
        signatures.check(self.trainer, "_get_output_dir", takes=1)
        self.loop_patches.wrap(self.trainer, "_save_checkpoint", self._save_checkpoint, takes=2)
        self.loop_patches.wrap(self.trainer.callback_handler, "on_save", self._on_save, takes=3)
        if self.trainer.args.metric_for_best_model and hasattr(self.trainer, "_determine_best_metric"):
            self.loop_patches.wrap(self.trainer, "_determine_best_metric", self._determine_best_metric)

    def finish(self) -> None:
        if hasattr(self, "_at_start") and self._named_at != self.session.step and (names := self._spoiled()):
            self._name(names, "The model in memory is not usable. Do not save it over a good one.")

    def fail(self, error: BaseException) -> None:
        """The skips that stopped the run may have come after an update that spoiled the weights."""
        if isinstance(error, NonFiniteError):
            self.finish()

    def _tensors(self) -> list[tuple[str, torch.Tensor]]:
        model = self.trainer.model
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
            if name not in module._non_persistent_buffers_set
        ]
        named = [(name, own_part(tensor)) for name, tensor in (*weights, *saved) if not is_lazy(tensor)]
        return [(name, tensor) for name, tensor in named if has_extremes(tensor)]

    def _spoiled(self) -> list[str]:
        return [name for name, tensor in self._tensors() if self._is_spoiled(name, tensor)]

    def _is_spoiled(self, name: str, tensor: torch.Tensor) -> bool:
        (nan, infinite), (was_nan, was_infinite) = extremes(tensor), self._at_start.get(name, (False, True))
        is_frozen = type(tensor) is torch.nn.Parameter and not tensor.requires_grad  # it may be the log of a count
        return (nan and (tensor.requires_grad or not was_nan)) or (infinite and not (was_infinite or is_frozen))

    def _determine_best_metric(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        state = self.trainer.state
        self._earlier_best = state.global_step, {name: value for name, value in vars(state).items() if name in _BEST}
        return call(*args, **kwargs)

    def _save_checkpoint(self, call: Call, model: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        names = self.session.guarded(self, self._spoiled) or []
        if adapter.is_sharded(trainer) and dist.is_initialized():  # saving shards is a collective already
            count = torch.tensor(len(names), device=trainer.args.device)
            dist.all_reduce(count)
            names = names or ["a shard of another rank"] * bool(count)
        self._set_aside = bool(names) and self.settings.allows(_SWITCH)
        if self._set_aside and self._earlier_best and self._earlier_best[0] == trainer.state.global_step:
            vars(trainer.state).update(self._earlier_best[1])  # a model that predicts one class can score best
        aside = os.path.join(trainer._get_output_dir(trial), ASIDE)
        with Patches() as patches:
            if self._set_aside:
                self._name(names, f"This checkpoint went to {aside}. The earlier ones were not rotated away.")
                patches.wrap(trainer, "_get_output_dir", lambda call, trial=None: aside)
                patches.set(trainer.args, "push_to_hub", False)
                patches.set(trainer.args, "save_total_limit", 1)
                patches.set(trainer.state, "best_model_checkpoint", None)
            elif names:
                self._name(names, self.settings.why_not(_SWITCH))
            return call(model, trial, *args, **kwargs)

    def _on_save(self, call: Call, args: Any, state: Any, control: Any, *more: Any, **kwargs: Any) -> Any:
        if not self._set_aside:
            return call(args, state, control, *more, **kwargs)
        control.should_save = False  # other callbacks would look for the checkpoint in its usual place
        return control

    def _name(self, names: list[str], action: str) -> None:
        self._named_at = self.session.step
        message = f"{counted(len(names), 'tensor')} of the model held NaN or infinity: {listed(names)}."
        self.say("nonfinite-weights", message, action, tensors=names[:20])
