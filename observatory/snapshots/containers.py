"""Copies of plain containers that can be put back in place, since others may hold the same ones."""

import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any

_KINDS = frozenset((dict, defaultdict, OrderedDict, list, set, deque))
_LONGEST = 4096  # a longer one is data, and too slow to copy for each batch


def small_containers(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if type(value) in _KINDS and len(value) <= _LONGEST]


class Containers:
    """A snapshot of what these hold."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self.contents = [(container, container.copy()) for container in containers]

    def restore(self) -> None:
        """Another thread may be using one, so those that are as they were are left alone, and a dict keeps its keys."""
        for container, held in self.contents:
            if isinstance(container, set):  # with the least change, since its order depends on its past
                for member in container ^ held:
                    (container.add if member in held else container.discard)(member)
            elif not _is_alike(container, held):
                _put_in_order(container, held)


def _put_in_order(container: Any, held: Any) -> None:
    if isinstance(container, list):
        container[:] = held
        return
    if isinstance(container, dict):
        container.update(held)
        for key in container.keys() - held.keys():
            container.pop(key, None)
        if all(map(operator.is_, list(container), held)):  # hooks run in their order
            return
    container.clear()
    (container.extend if isinstance(container, deque) else container.update)(held)


def _is_alike(container: Any, held: Any) -> bool:
    return len(container) == len(held) and (not held or all(map(operator.is_, _items(container), _items(held))))


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
