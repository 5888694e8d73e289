"""What modules keep beside their weights and buffers, and a forward pass may change all the same."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from io import IOBase
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import nn

if TYPE_CHECKING:
    from observatory.snapshots.buffers import BufferBackup

_NUMBERS = (int, float, bool)
_PLAIN = frozenset((*_NUMBERS, type(None), tuple, torch.Tensor))


class ModuleState:
    """Their own values and the versions of their tensors, as they are now. It takes a walk over all modules."""

    def __init__(self, model: nn.Module, beside: Mapping[str, object]) -> None:
        """Of what is kept `beside` the model, modules and tensors are watched too. Iterators show no state."""
        roots = {"": model} | {name: value for name, value in beside.items() if isinstance(value, nn.Module)}
        paths: dict[nn.Module, str] = {}
        for prefix, root in roots.items():
            paths |= {module: path for path, module in root.named_modules(prefix=prefix) if module not in paths}
        self._modules = [(path, module, _values(module), _versions(module)) for module, path in paths.items()]
        self._tensors = {name: (value, value._version) for name, value in beside.items() if _has_version(value)}
        self._iterators = [
            name for name, value in beside.items() if isinstance(value, Iterator) and not isinstance(value, IOBase)
        ]

    def moved_beside(self) -> list[str]:
        """The tensors that have changed, and all iterators."""
        return [
            name for name, (tensor, version) in self._tensors.items() if tensor._version != version
        ] + self._iterators

    def changed_values(self, rewound: list[nn.Module]) -> list[str]:
        """Plain attributes. Many are only kept for a log, or as a cache."""
        return [
            _full_name(path, name)
            for path, module, values, _ in self._modules
            if not any(module is each for each in rewound)
            for name, value in _values(module).items()
            if value != values.get(name)
        ]

    def changed_tensors(self, buffers: "BufferBackup", trained_too: bool = True) -> list[str]:
        """Those that `buffers` does not put back. A write through `.data` leaves no trace."""
        return [
            _full_name(path, name)
            for path, module, _, versions in self._modules
            for name, version in _versions(module).items()
            if versions.get(name, version) != version
            and not buffers.knows((module, name))
            and (trained_too or not getattr(module, name).requires_grad)
        ]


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


def _values(module: nn.Module) -> dict[str, object]:
    signs = ((name, _sign_of(value)) for name, value in vars(module).items() if not name.endswith("_hooks"))
    return {name: sign for name, sign in signs if sign is not None}


def _sign_of(value: Any) -> object:
    """What changes when the value does."""
    if type(value) in _NUMBERS:
        return repr(value)  # NaN equals nothing
    if type(value) in (list, deque):
        return len(value)
    is_state = _has_version(value) and not value.requires_grad  # else each pass makes it anew, as under weight_norm
    return (id(value), value._version) if is_state else None


def _versions(module: nn.Module) -> dict[str, tuple[int, int]]:
    if getattr(module, "max_norm", None) and isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return {}  # it writes, but a second time to no effect
    tensors = (*module._parameters.items(), *module._buffers.items())
    return {name: (id(tensor), tensor._version) for name, tensor in tensors if _has_version(tensor)}


def _has_version(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and type(value) in (torch.Tensor, nn.Parameter) and not value.is_inference()


def _full_name(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
