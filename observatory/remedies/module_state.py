"""What modules keep beside their weights and buffers, and a forward pass may change all the same."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

_NUMBERS = (int, float, bool)
_PLAIN = frozenset((*_NUMBERS, type(None), tuple, torch.Tensor))


class ModuleState:
    """Their own numbers and the versions of their tensors, as they are now. It takes a walk over all modules."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [(path, module, _numbers(module), _versions(module)) for path, module in model.named_modules()]

    def changed_numbers(self, rewound: list[nn.Module]) -> list[str]:
        return [
            _full_name(path, name)
            for path, module, numbers, _ in self._modules
            if not any(module is each for each in rewound)
            for name, value in _numbers(module).items()
            if repr(value) != repr(numbers.get(name))  # NaN equals nothing
        ]

    def changed_tensors(self) -> dict[str, tuple[nn.Module, str]]:
        """Frozen parameters and buffers, with their places. A write through `.data` leaves no trace."""
        return {
            _full_name(path, name): (module, name)
            for path, module, _, versions in self._modules
            for name, version in _versions(module).items()
            if versions.get(name, version) != version
        }


class Bindings:
    """What the plain attributes of some modules are bound to now, such as a cache and the length that it is for."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._saved = [(module, _plain(module)) for module in modules]

    def restore(self) -> None:
        for module, saved in self._saved:
            for name in _plain(module).keys() - saved.keys():
                if hasattr(type(module), name):  # its first value was the class's
                    del vars(module)[name]
            vars(module).update(saved)


def _plain(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if type(value) in _PLAIN and name != "training"}


def _numbers(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if type(value) in _NUMBERS}


def _versions(module: nn.Module) -> dict[str, tuple[int, int]]:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):  # with max_norm it writes, but a second time to no effect
        return {}
    tensors = (*module._parameters.items(), *module._buffers.items())
    plain = ((name, tensor) for name, tensor in tensors if type(tensor) in (torch.Tensor, nn.Parameter))
    return {
        name: (id(tensor), tensor._version)
        for name, tensor in plain
        if tensor is not None and not (tensor.requires_grad or tensor.is_inference())
    }


def _full_name(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
