"""Snapshots of dicts, lists, sets and deques, and of the plain attributes of modules."""

import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

_KINDS = frozenset((dict, defaultdict, OrderedDict, list, set, deque))
_PLAIN = frozenset((int, float, bool, type(None), tuple, torch.Tensor))
_LONGEST = 4096  # a longer one is data, and too slow to copy for each batch


def small_containers(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if type(value) in _KINDS and len(value) <= _LONGEST]


class ContainerSnapshot:
    """A shallow snapshot of some containers. They are restored in place, since other code may hold them too."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self.contents = [(container, container.copy()) for container in containers]

    def restore(self) -> None:
        """Another thread may be using one, so it skips unchanged ones, and empties a dict only to reorder it."""
        for container, saved in self.contents:
            if isinstance(container, set):  # with the least change, since its order depends on its past
                for member in container ^ saved:
                    (container.add if member in saved else container.discard)(member)
            elif not _has_same_items(container, saved):
                _refill(container, saved)


class AttributeSnapshot:
    """A snapshot of the numbers, tuples and tensors that modules hold as attributes, such as a cache and its length.

    Unlike a snapshot of their whole `__dict__`, it leaves alone the hooks and patches that were added since.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._saved = [(module, _plain_attributes(module)) for module in modules]

    def restore(self) -> None:
        for module, saved in self._saved:
            for name in _plain_attributes(module).keys() - saved.keys():
                if hasattr(type(module), name):  # its first value was the class's
                    del vars(module)[name]
            vars(module).update(saved)


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if type(value) in _PLAIN and name != "training"}


def _refill(container: Any, saved: Any) -> None:
    if isinstance(container, list):
        container[:] = saved
        return
    if isinstance(container, dict):
        container.update(saved)
        for key in container.keys() - saved.keys():
            container.pop(key, None)
        if all(map(operator.is_, list(container), saved)):  # hooks run in their order
            return
    container.clear()
    (container.extend if isinstance(container, deque) else container.update)(saved)


def _has_same_items(container: Any, saved: Any) -> bool:
    return len(container) == len(saved) and (not saved or all(map(operator.is_, _items(container), _items(saved))))


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
