"""Follows one forward and backward pass, module by module, to the first value that is not finite. It syncs at each."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from observatory.core.patching import Patches
from observatory.probes.batches import tensors_in
from observatory.probes.extremes import has_extremes, is_finite


class Origin(NamedTuple):
    module: str  # "" is the model itself
    is_gradient: bool = False  # or else its output
    came_in: bool = False  # whether the module's input was not finite either


class ModuleTrace:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._open: list[tuple[str, bool]] = []  # the calls under way, and whether their inputs were finite
        self._owners: dict[Any, str] = {}  # by autograd node: the innermost module that made it
        self._output: Origin | None = None
        self._minus_infinity: Origin | None = None  # which a mask holds on purpose
        self._gradient: Origin | None = None
        self.spoils_gradients = False  # those of the weights. A masked NaN does not.

    @property
    def origin(self) -> Origin | None:
        if self._output and self._output.came_in and self._minus_infinity:
            return self._minus_infinity
        return self._output or self._gradient

    def run(self, forward: Callable[[], Any]) -> None:
        """No weight's `grad` is touched. What was found before an error still counts."""
        try:
            with Patches() as hooks:
                for name, module in self._model.named_modules():
                    if not isinstance(module, torch.jit.ScriptModule):
                        enter, leave = functools.partial(self._enter, name), functools.partial(self._leave, name)
                        hooks.on_undo(module.register_forward_pre_hook(enter, with_kwargs=True).remove)
                        hooks.on_undo(module.register_forward_hook(leave).remove)
                outputs = tensors_in(forward())
            self._claim(outputs, "")
            self._backward([output for output in outputs if output.requires_grad])
        finally:
            self._owners.clear()

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = _tensors([*args, *kwargs.values()])
        self._claim(inputs, self._open[-1][0] if self._open else "")
        self._open.append((name, self._output is None and any(map(_is_bad_beyond_a_mask, inputs))))

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        outputs, (_, came_in) = _tensors(output if isinstance(output, list | tuple) else [output]), self._open.pop()
        self._claim(outputs, name)
        if self._output is None and any(map(_is_bad_beyond_a_mask, outputs)):
            masked = self._minus_infinity is not None and not all(map(is_finite, _tensors(args)))
            self._minus_infinity = self._minus_infinity if masked and not came_in else None
            self._output = Origin(name, came_in=came_in or masked)
        elif not (self._output or self._minus_infinity or all(is_finite(t) for t in outputs if t.requires_grad)):
            self._minus_infinity = Origin(name)  # a mask is made of constants, and needs no gradient

    def _claim(self, tensors: list[torch.Tensor], name: str) -> None:
        waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
        while waiting:
            if (node := waiting.pop()) is not None and node not in self._owners and node.next_functions:
                self._owners[node] = name
                waiting += (earlier for earlier, _ in node.next_functions)

    def _backward(self, outputs: list[torch.Tensor]) -> None:
        """From the losses among the outputs, or else from all of them."""
        outputs = [output for output in outputs if output.numel() == 1] or outputs
        weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        if not (outputs and weights):
            return
        with Patches() as hooks:
            for node, name in self._owners.items():
                hooks.on_undo(node.register_hook(functools.partial(self._after_node, name)).remove)
            for weight in weights:
                hooks.on_undo(weight.register_hook(self._weight_gradient).remove)
            torch.autograd.grad(outputs, weights, list(map(torch.ones_like, outputs)), allow_unused=True)

    def _after_node(self, name: str, computed: Any, received: Any) -> None:
        if self._gradient is None and not all(map(is_finite, _tensors(computed))):
            self._gradient = Origin(name, is_gradient=True)

    def _weight_gradient(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        """It is swapped for one that takes no memory."""
        if gradient is None or gradient.is_sparse:
            return None
        self.spoils_gradients = self.spoils_gradients or not is_finite(gradient)
        return gradient.new_zeros(()).expand_as(gradient)


def _tensors(values: Any) -> list[torch.Tensor]:
    return [tensor for value in values for tensor in tensors_in(value)]


def _is_bad_beyond_a_mask(tensor: torch.Tensor) -> bool:
    if tensor.is_complex() or not has_extremes(tensor):
        return not is_finite(tensor)
    return not tensor.detach().max().item() < math.inf
