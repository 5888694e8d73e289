"""Trainer clears only the model's gradients. Those of the optimizer's other parameters add up over the whole run."""

import functools
import weakref
from collections import Counter, defaultdict
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn.parameter import is_lazy

from observatory.compat.torch import sparse_values, version_of
from observatory.core.patching import Call, Patches
from observatory.core.text import counted
from observatory.engine.loop import optimized_parameters
from observatory.engine.order import Stage
from observatory.engine.training_plugin import TrainingPlugin

_SWITCH = "stale-gradients"
_PATIENCE = 50  # steps for which a callback may gather a gradient before it is named


class _Leftover:
    """A gradient as an update has left it. Its norm shows a write through `.data`."""

    def __init__(self, gradient: torch.Tensor) -> None:
        self._gradient, self._version, self._norm = weakref.ref(gradient), version_of(gradient), _norm_of(gradient)

    @property
    def was_written_to(self) -> bool:
        """Or another was, with which it shares its memory."""
        return (gradient := self._gradient()) is not None and version_of(gradient) != self._version

    @property
    def is_zero(self) -> bool:
        """Then there is nothing to clear, and a script's own clearing would not show."""
        return not self._norm

    def is_still(self, gradient: torch.Tensor | None) -> bool:
        if gradient is None or gradient is not self._gradient():
            return False
        return torch.allclose(_norm_of(gradient), self._norm, atol=0, equal_nan=True)


class StaleGradients(TrainingPlugin):
    """One is cleared only if the optimizer applies it again, and no code of the user's runs between the steps.

    Such code may gather the gradient on purpose, and use it many steps later. It is then only watched.
    """

    title = "Clearing gradients outside the model"
    only_when_sampled = ("on_step_start", "on_step_end")

    def on_train_start(self) -> None:
        self._outside: set[torch.Tensor] = set()
        self._nodes: dict[torch.Tensor, Any] = {}  # that accumulate. One that nobody holds is dropped with its hooks.
        self._accumulated: dict[torch.Tensor, weakref.ref[torch.Tensor]] = {}  # unlike those that a script assigns
        self._left: dict[torch.Tensor, _Leftover] = {}
        self._known_stale: set[torch.Tensor] = set()
        self._managed: set[torch.Tensor] = set()  # whose gradient the script has cleared or written to
        self._stale_steps: Counter[torch.Tensor] = Counter()  # of those that are only watched
        self._hooks: dict[torch.Tensor, Patches] = defaultdict(Patches)
        self.train_patches.on_undo(lambda: self._forget(set(self._hooks)))
        if self.loop.step_owner or self.loop.strategy.is_sharded:
            self.mute("on_optimizer_change", "on_step_start", "on_step_end")

    def on_optimizer_change(self) -> None:
        """What the last one has left is stale for this one too."""
        self._optimizer, self._count = self.loop.torch_optimizer, 0
        if self._nodes:
            self._hook_step()
        self._find_outside()

    def on_step_start(self) -> None:
        self._clear_known()
        self._find_outside()

    def _find_outside(self) -> None:
        count = sum(len(group["params"]) for group in getattr(self._optimizer, "param_groups", ()))
        if count != self._count:
            optimized: set[torch.Tensor] = set(optimized_parameters(self.loop))
            self._count, self._outside = count, optimized - set(self.loop.model.parameters())
            self._forget(self._hooks.keys() - self._outside)
            if self._outside:
                self.listen_at_every_step("on_step_start")
                self.listen_at_every_step("on_step_end")
        for weight in self._outside:
            if weight not in self._nodes and _takes_gradients(weight):
                self._watch(weight)

    def _forget(self, weights: set[torch.Tensor]) -> None:
        """The gradient of one that has left the optimizer is the script's own affair."""
        self._known_stale -= weights
        for weight in weights:
            self._hooks.pop(weight).undo()
            for table in (self._nodes, self._accumulated, self._left, self._stale_steps):
                table.pop(weight, None)

    def on_before_backward(self) -> None:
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
        self.wrap(Stage.OPTIMIZER_STEP, self._optimizer_step, self.optimizer_patches)

    def on_step_end(self) -> None:
        own = ((weight, gradient()) for weight, gradient in self._accumulated.items())
        self._left = {weight: _Leftover(left) for weight, left in own if left is not None and left is weight.grad}

    def on_train_end(self) -> None:
        self._clear_known()  # or the next train() would begin with them
        for weight, steps in self._stale_steps.items():
            if steps > 1 and not (weight in self._left and not self._left[weight].is_still(weight.grad)):
                self._name(weight, self._why_not())

    def _before_accumulating(self, weight: torch.Tensor, *gradients: object) -> None:
        self.guarded(self._clear_if_stale, weight)

    def _after_accumulating(self, weight: torch.Tensor, *gradients: object) -> None:
        if weight.grad is not None:
            self._accumulated[weight] = weakref.ref(weight.grad)

    def _optimizer_step(self, call: Call) -> Any:
        self.guarded(self._clear_unused)
        return call()

    def _clear_known(self) -> None:
        for weight in self._known_stale:
            self._clear_if_stale(weight)

    def _clear_unused(self) -> None:
        for weight, left in list(self._left.items()):
            if not left.was_written_to:  # a script may give it the same gradient in each step
                self._clear_if_stale(weight)

    def _clear_if_stale(self, weight: torch.Tensor) -> None:
        if (left := self._left.pop(weight, None)) is None or weight in self._managed or left.is_zero:
            return
        if not left.is_still(weight.grad):
            if weight.grad is not None or self.loop.user_code.between_steps():  # else a replay may have dropped it
                self._managed.add(weight)
                self._stale_steps.pop(weight, None)
        elif not self._is_applied(weight):
            return
        elif self.loop.user_code.between_steps():
            self._stale_steps[weight] += 1
            if self._stale_steps[weight] == _PATIENCE:
                self._name(weight, self._why_not())
        elif self.settings.allows(_SWITCH):
            self._known_stale.add(weight)
            weight.grad = None
            self._name(weight, "Such gradients are cleared with each step.", corrected=True)
        else:
            self._name(weight, self.settings.why_not(_SWITCH))

    def _is_applied(self, weight: torch.Tensor) -> bool:
        groups = (group for group in self._optimizer.param_groups if any(weight is each for each in group["params"]))
        return any(group.get("initial_lr", group.get("lr")) != 0 for group in groups)

    def _why_not(self) -> str:
        return (
            f"It is left as it is, since {self.loop.user_code.between_steps() or 'your code'} may gather it on purpose."
        )

    def _name(self, weight: torch.Tensor, action: str, corrected: bool = False) -> None:
        if self.first_time("stale"):
            self.report(
                "gradient-never-cleared",
                f"A parameter of {counted(weight.numel(), 'element')} is in the optimizer but not in the model. "
                "Trainer does not clear its gradient, so each update would get those of all steps so far.",
                action,
                corrected=corrected,
                shape=list(weight.shape),
            )


def _takes_gradients(weight: torch.Tensor) -> bool:
    return weight.requires_grad and not is_lazy(weight)


def _norm_of(gradient: torch.Tensor) -> torch.Tensor:
    norm: torch.Tensor = torch.linalg.vector_norm(
        (sparse_values(gradient) if gradient.is_sparse else gradient).detach(), 1
    )
    return norm
