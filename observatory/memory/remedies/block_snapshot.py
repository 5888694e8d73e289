"""A snapshot of a checkpointed block before its forward pass, so that the recomputation gives the same result."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from observatory.snapshots.buffers import BufferBackup
from observatory.snapshots.containers import ContainerSnapshot, small_containers
from observatory.snapshots.own_generators import OwnGenerators
from observatory.snapshots.random_state import capture_random
from observatory.snapshots.snapshot import Snapshots, restoring

_SMALL = 16 << 10  # bytes


class BlockSnapshot:
    """Its attributes, hooks, buffers and random state. `torch.utils.checkpoint` restores only torch's generators.

    The attributes matter since they hold switches, such as which adapter is active.
    """

    def __init__(self, block: nn.Module, buffers: BufferBackup) -> None:
        self._block, self._attributes = block, ContainerSnapshot(map(vars, block.modules()))
        held = (value for _, attributes in self._attributes.contents for value in attributes.values())
        self._containers = ContainerSnapshot(small_containers(held))
        self._buffers, self._copies = buffers, buffers.copy_of(block)
        self._random, self._generators = capture_random(), OwnGenerators.of_model(block).snapshot()

    def drop_large_tensors(self) -> None:
        """After the forward pass: frees copies of constants, and stale results such as an attention map."""
        self._copies.drop_unchanged(larger_than=_SMALL)
        for now, then in self._attributes.contents:
            for name, value in then.items():
                if (
                    type(value) is torch.Tensor
                    and now.get(name) is not value
                    and value.numel() * value.itemsize > _SMALL
                ):
                    then[name] = now.get(name)

    def restore(self) -> None:
        Snapshots(self._attributes, self._containers, self._copies, self._generators, self._random).restore()

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """For the recomputation. What that changes is undone after it, or BatchNorm would count the batch twice."""
        containers = ContainerSnapshot(
            container for container, _ in self._attributes.contents + self._containers.contents
        )
        now = containers, self._generators.generators.snapshot(), capture_random()
        with self._buffers.preserved(self._block), restoring(*now):
            self.restore()
            yield
