"""Finds the state that a forward pass has changed and that no snapshot restores, so that a retry is called inexact."""

from collections import deque
from collections.abc import Iterator, Mapping
from io import IOBase
from typing import Any, TypeGuard

import torch
from torch import nn

from observatory.compat.torch import buffer_table, parameter_table, version_of
from observatory.snapshots.buffers import BufferBackup

_NUMBERS = (int, float, bool)


class ModuleFingerprint:
    """A fingerprint of all modules' attributes and tensors, to compare with later. It copies and restores nothing."""

    def __init__(self, model: nn.Module, beside: Mapping[str, object]) -> None:
        """`beside` is what the loop holds apart from the model, by name. Its modules and tensors are watched too."""
        roots = {"": model} | {name: value for name, value in beside.items() if isinstance(value, nn.Module)}
        paths: dict[nn.Module, str] = {}
        for prefix, root in roots.items():
            paths |= {module: path for path, module in root.named_modules(prefix=prefix) if module not in paths}
        self._modules = [(path, module, _values(module), _versions(module)) for module, path in paths.items()]
        self._tensors = {name: (value, version_of(value)) for name, value in beside.items() if _has_version(value)}
        self._iterators = [
            name for name, value in beside.items() if isinstance(value, Iterator) and not isinstance(value, IOBase)
        ]

    def changed_beside_model(self) -> list[str]:
        """The tensors of `beside` that have changed, and all its iterators, whose position cannot be read."""
        return [
            name for name, (tensor, version) in self._tensors.items() if version_of(tensor) != version
        ] + self._iterators

    def changed_values(self, rewound: list[nn.Module]) -> list[str]:
        """Plain attributes that have changed, outside the `rewound` modules. Many are only a log or a cache."""
        return [
            _full_name(path, name)
            for path, module, values, _ in self._modules
            if not any(module is each for each in rewound)
            for name, value in _values(module).items()
            if value != values.get(name)
        ]

    def changed_tensors(self, buffers: BufferBackup, trained_too: bool = True) -> list[str]:
        """Weights and buffers that have changed, and that `buffers` does not restore. `.data` hides a write."""
        return [
            _full_name(path, name)
            for path, module, _, versions in self._modules
            for name, version in _versions(module).items()
            if versions.get(name, version) != version
            and not buffers.knows((module, name))
            and (trained_too or not getattr(module, name).requires_grad)
        ]


def _values(module: nn.Module) -> dict[str, object]:
    fingerprints = ((name, _fingerprint(value)) for name, value in vars(module).items() if not name.endswith("_hooks"))
    return {name: found for name, found in fingerprints if found is not None}


def _fingerprint(value: Any) -> object:
    """Something that changes when the value does, or None if the value is not watched."""
    if type(value) in _NUMBERS:
        return repr(value)  # NaN equals nothing
    if type(value) in (list, deque):
        return len(value)
    is_state = _has_version(value) and not value.requires_grad  # else forward recomputes it, as under weight_norm
    return (id(value), version_of(value)) if is_state else None


def _versions(module: nn.Module) -> dict[str, tuple[int, int]]:
    if getattr(module, "max_norm", None) and isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return {}  # it renormalizes its weight in place, but a retry gives the same result
    tensors = (*parameter_table(module).items(), *buffer_table(module).items())
    return {name: (id(tensor), version_of(tensor)) for name, tensor in tensors if _has_version(tensor)}


def _has_version(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and type(value) in (torch.Tensor, nn.Parameter) and not value.is_inference()


def _full_name(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
