"""What a subclass of Trainer keeps on itself as it runs a batch, such as trl's counters and metrics."""

from typing import Any

from observatory.snapshots.containers import ContainerSnapshot, small_containers

_WIDEST = 128  # what a dict of more keys holds is data, such as the documents of each query
_DEPTH = 3


class TrainerSnapshot:
    def __init__(self, trainer: Any) -> None:
        self._objects = ContainerSnapshot((vars(trainer), vars(trainer.state))).contents
        self._containers: list[ContainerSnapshot] = []
        self._copy_containers(self._objects[0][1], _DEPTH)

    def restore(self) -> None:
        for own, saved in self._objects:
            own.update(saved)
        for containers in self._containers:
            containers.restore()

    def forget_containers(self) -> None:
        """They may hold tensors."""
        self._containers = []

    def _copy_containers(self, holder: dict[Any, Any], depth: int) -> None:
        """`holder` is a copy, since another thread may be writing to the original."""
        self._containers.append(containers := ContainerSnapshot(small_containers(holder.values())))
        for _, saved in containers.contents:
            if depth > 1 and isinstance(saved, dict) and len(saved) <= _WIDEST:
                self._copy_containers(saved, depth - 1)
