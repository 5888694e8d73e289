"""What a subclass of Trainer keeps on itself as it runs a batch, such as trl's counters and metrics."""

from collections import defaultdict, deque
from typing import Any

from observatory.remedies.module_state import ModuleState

_CONTAINERS = frozenset((dict, defaultdict, list, deque))
_LONGEST = 4096  # a longer one is data, and too slow to copy for each batch
_WIDEST = 128  # likewise for what a dict of more keys holds, such as the documents of each query
_DEPTH = 3
_WRAPPERS = ("model_wrapped", "deepspeed")


class Attributes:
    """A copy of them as they are now, which can be put back in place."""

    def __init__(self, trainer: Any) -> None:
        self._objects = [(own, own.copy()) for own in (vars(trainer), vars(trainer.state))]
        self._containers: list[tuple[Any, Any]] = []
        self._copy_containers(self._objects[0][1], _DEPTH)

    def restore(self) -> None:
        for own, saved in self._objects:
            own.update(saved)
        for container, saved in self._containers:
            if type(container) is list:
                container[:] = saved
            elif type(container) is deque:
                container.clear()
                container.extend(saved)
            else:
                container.update(saved)
                for key in container.keys() - saved.keys():
                    del container[key]

    def forget_containers(self) -> None:
        """They may hold tensors."""
        self._containers = []

    def _copy_containers(self, holder: dict[Any, Any], depth: int) -> None:
        """`holder` is a copy, since another thread may be writing to the original."""
        for value in holder.values():
            if type(value) in _CONTAINERS and len(value) <= _LONGEST:
                self._containers.append((value, saved := value.copy()))
                if depth > 1 and isinstance(value, dict) and len(saved) <= _WIDEST:
                    self._copy_containers(saved, depth - 1)


def state_of(trainer: Any) -> ModuleState:
    """Of the model, and of what the Trainer holds beside it, such as a teacher. It cannot be put back."""
    held = vars(trainer).copy().items()
    return ModuleState(trainer.model, {f"Trainer.{name}": value for name, value in held if name not in _WRAPPERS})
