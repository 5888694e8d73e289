"""Trainer clears only the model's gradients. Those of the optimizer's other parameters add up over the whole run."""

import functools
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn.parameter import is_lazy

from observatory.core.patching import Call, Patches
from observatory.core.text import counted
from observatory.trainer import adapter
from observatory.trainer.part import Part

_SWITCH = "stale-gradients"


class _Leftover:
    """A gradient as an update has left it. Its norm shows a write through `.data`."""

    def __init__(self, gradient: torch.Tensor) -> None:
        self._gradient, self._version, self._norm = weakref.ref(gradient), gradient._version, _norm_of(gradient)

    @property
    def was_written_to(self) -> bool:
        """Or another was, with which it shares its memory."""
        return (gradient := self._gradient()) is not None and gradient._version != self._version

    def is_still(self, gradient: torch.Tensor | None) -> bool:
        if gradient is None or gradient is not self._gradient():
            return False
        return bool(self._norm) and torch.allclose(_norm_of(gradient), self._norm, atol=0, equal_nan=True)


class StaleGradients(Part):
    """A script may clear them itself, at any time. So one is stale only if it is still there when it is next used."""

    title = "Clearing gradients outside the model"
    depth = 44
    only_when_sampled = ("boundary", "step_end")

    def begin(self) -> None:
        self._outside: set[torch.Tensor] = set()
        self._nodes: dict[torch.Tensor, Any] = {}  # that accumulate. One that nobody holds is dropped with its hooks.
        self._accumulated: dict[torch.Tensor, weakref.ref[torch.Tensor]] = {}  # unlike those that a script assigns
        self._left: dict[torch.Tensor, _Leftover] = {}
        self._known_stale: set[torch.Tensor] = set()
        self._hooks: dict[torch.Tensor, Patches] = defaultdict(Patches)
        self.loop_patches.on_undo(lambda: self._forget(set(self._hooks)))
        if adapter.step_owner(self.trainer) or adapter.is_sharded(self.trainer):
            self.session.stop_telling(self, "hook_optimizer", "boundary", "step_end")

    def hook_optimizer(self) -> None:
        """What the last one has left is stale for this one too."""
        self._optimizer, self._count = adapter.torch_optimizer(self.trainer), 0
        if self._nodes:
            self._hook_step()
        self._find_outside()

    def boundary(self) -> None:
        self._clear_known()
        self._find_outside()

    def _find_outside(self) -> None:
        count = sum(len(group["params"]) for group in getattr(self._optimizer, "param_groups", ()))
        if count != self._count:
            optimized: set[torch.Tensor] = set(adapter.optimized_parameters(self.trainer))
            self._count, self._outside = count, optimized - set(self.trainer.model.parameters())
            self._forget(self._hooks.keys() - self._outside)
            if self._outside:
                self.session.tell_at_every_step(self, "boundary")
                self.session.tell_at_every_step(self, "step_end")
        for weight in self._outside:
            if weight not in self._nodes and _takes_gradients(weight):
                self._watch(weight)

    def _forget(self, weights: set[torch.Tensor]) -> None:
        """The gradient of one that has left the optimizer is the script's own affair."""
        self._known_stale -= weights
        for weight in weights:
            self._hooks.pop(weight).undo()
            for table in (self._nodes, self._accumulated, self._left):
                table.pop(weight, None)

    def before_backward(self) -> None:
        """A parameter that the loss has moved to its device has a new node."""
        for weight in self._outside:
            if _takes_gradients(weight) and get_gradient_edge(weight).node is not self._nodes.get(weight):
                self._watch(weight)

    def _watch(self, weight: torch.Tensor) -> None:
        patches = self._hooks[weight]
        if not self._nodes:
            self._hook_step()
        node = self._nodes[weight] = get_gradient_edge(weight).node
        patches.on_undo(node.register_prehook(functools.partial(self._before_accumulating, weight)).remove)
        patches.on_undo(node.register_hook(functools.partial(self._after_accumulating, weight)).remove)

    def _hook_step(self) -> None:
        self.optimizer_patches.wrap(self.trainer.optimizer, "step", self._optimizer_step)

    def step_end(self) -> None:
        own = ((weight, gradient()) for weight, gradient in self._accumulated.items())
        self._left = {weight: _Leftover(left) for weight, left in own if left is not None and left is weight.grad}

    def finish(self) -> None:
        self._clear_known()  # or the next train() would begin with them

    def _before_accumulating(self, weight: torch.Tensor, *gradients: object) -> None:
        self.session.guarded(self, self._clear_if_stale, weight)

    def _after_accumulating(self, weight: torch.Tensor, *gradients: object) -> None:
        if weight.grad is not None:
            self._accumulated[weight] = weakref.ref(weight.grad)

    def _optimizer_step(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self.session.guarded(self, self._clear_unused)
        return call(*args, **kwargs)

    def _clear_known(self) -> None:
        for weight in self._known_stale:
            self._clear_if_stale(weight)

    def _clear_unused(self) -> None:
        for weight, left in list(self._left.items()):
            if not left.was_written_to:  # a script may give it the same gradient in each step
                self._clear_if_stale(weight)

    def _clear_if_stale(self, weight: torch.Tensor) -> None:
        if (left := self._left.pop(weight, None)) is None or not left.is_still(weight.grad):
            return
        self._known_stale.add(weight)
        if clears := self.settings.allows(_SWITCH):
            weight.grad = None
        if self.first_time("stale"):
            self.say(
                "gradient-never-cleared",
                f"A parameter of {counted(weight.numel(), 'element')} is in the optimizer but not in the model. "
                "Trainer does not clear its gradient, so each update would get those of all steps so far.",
                "Such gradients are cleared with each step." if clears else self.settings.why_not(_SWITCH),
                corrected=clears,
                shape=list(weight.shape),
            )


def _takes_gradients(weight: torch.Tensor) -> bool:
    return weight.requires_grad and not is_lazy(weight)


def _norm_of(gradient: torch.Tensor) -> torch.Tensor:
    norm: torch.Tensor = torch.linalg.vector_norm((gradient._values() if gradient.is_sparse else gradient).detach(), 1)
    return norm
