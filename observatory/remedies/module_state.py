"""What modules keep beside their weights and buffers, and a forward pass may change all the same."""

from typing import Any

import torch
from torch import nn

_NUMBERS = (int, float, bool)


class ModuleState:
    """Their own numbers and the versions of their tensors, as they are now. It takes a walk over all modules."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [(path, module, _numbers(module), _versions(module)) for path, module in model.named_modules()]

    def changed_numbers(self) -> list[str]:
        return [
            _full_name(path, name)
            for path, module, numbers, _ in self._modules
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

    def restore_numbers(self) -> None:
        for _, module, numbers, _ in self._modules:
            for name in _numbers(module).keys() - numbers.keys():
                if hasattr(type(module), name):  # its first value was the class's
                    del vars(module)[name]
            vars(module).update(numbers)


def _numbers(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if type(value) in _NUMBERS}


def _versions(module: nn.Module) -> dict[str, tuple[int, int]]:
    tensors = (*module._parameters.items(), *module._buffers.items())
    plain = ((name, tensor) for name, tensor in tensors if type(tensor) in (torch.Tensor, nn.Parameter))
    return {
        name: (id(tensor), tensor._version)
        for name, tensor in plain
        if tensor is not None and not (tensor.requires_grad or tensor.is_inference())
    }


def _full_name(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
