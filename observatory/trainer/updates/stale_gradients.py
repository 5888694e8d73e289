"""Trainer clears only the model's gradients. Those of the optimizer's other parameters add up over the whole run."""

import functools
import weakref
from typing import Any

import torch

from observatory.core.patching import Call
from observatory.core.text import counted
from observatory.trainer import adapter
from observatory.trainer.part import Part

_SWITCH = "stale-gradients"


class StaleGradients(Part):
    """A script may clear them itself, at any time. So one is stale only if it is still there when it is next used."""

    title = "Clearing gradients outside the model"
    depth = 44
    only_when_sampled = ("step_end",)

    def begin(self) -> None:
        self._fed: set[torch.Tensor] = set()  # by autograd, unlike the master copies that some optimizers keep
        self._left: dict[torch.Tensor, tuple[weakref.ref[torch.Tensor], int]] = {}  # by the last update

    def hook_optimizer(self) -> None:
        trainer = self.trainer
        if adapter.step_owner(trainer) or adapter.is_sharded(trainer):
            return
        others = set(adapter.optimized_parameters(trainer)) - set(trainer.model.parameters())
        if not (outside := [weight for weight in others if weight.requires_grad]):
            return
        for weight in outside:
            self.optimizer_patches.on_undo(weight.register_hook(functools.partial(self._arriving, weight)).remove)
        self.optimizer_patches.wrap(trainer.optimizer, "step", self._optimizer_step)
        self.session.tell_at_every_step(self, "step_end")

    def step_end(self) -> None:
        gradients = ((weight, weight.grad) for weight in self._fed)
        self._left = {weight: (weakref.ref(left), left._version) for weight, left in gradients if left is not None}

    def _arriving(self, weight: torch.Tensor, gradient: torch.Tensor) -> None:
        self._fed.add(weight)
        self.session.guarded(self, self._clear_if_stale, weight)

    def _optimizer_step(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        for unused in list(self._left):
            self.session.guarded(self, self._clear_if_stale, unused)
        return call(*args, **kwargs)

    def _clear_if_stale(self, weight: torch.Tensor) -> None:
        if (left := self._left.pop(weight, None)) is None or (gradient := weight.grad) is None:
            return
        if gradient is not left[0]() or gradient._version != left[1] or not gradient.any():
            return
        if clears := self.settings.allows(_SWITCH):
            weight.grad = None
        if self.first_time("stale"):
            self.say(
                "gradient-never-cleared",
                f"A parameter of {counted(weight.numel(), 'element')} is in the optimizer but not in the model. "
                "Trainer does not clear its gradient, so each update would get those of all steps so far.",
                "Such gradients are cleared with each step." if clears else self.settings.why_not(_SWITCH),
                shape=list(weight.shape),
            )
