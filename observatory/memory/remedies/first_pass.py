"""A block as it was when its forward pass began, so that checkpointing computes the same function again."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from observatory.snapshots.buffers import BufferBackup
from observatory.snapshots.containers import Containers, small_containers
from observatory.snapshots.own_generators import OwnGenerators
from observatory.snapshots.random_state import capture_random
from observatory.snapshots.snapshot import Snapshots, restoring

_SMALL = 16 << 10  # bytes


class FirstPass:
    """torch itself puts back only its own random state.

    A module's attributes hold its switches, such as an active adapter, and in dicts its hooks and weights.
    """

    def __init__(self, block: nn.Module, buffers: BufferBackup) -> None:
        self._block, self._attributes = block, Containers(map(vars, block.modules()))
        held = (value for _, attributes in self._attributes.contents for value in attributes.values())
        self._containers = Containers(small_containers(held))
        self._buffers, self._copies = buffers, buffers.copy_of(block)
        self._random, self._generators = capture_random(), OwnGenerators.of_model(block).snapshot()

    def end(self) -> None:
        """Lets go of what is large, and is a constant or the result of an earlier pass, such as an attention map."""
        self._copies.drop_unchanged(larger_than=_SMALL)
        for now, then in self._attributes.contents:
            for name, value in then.items():
                if (
                    type(value) is torch.Tensor
                    and now.get(name) is not value
                    and value.numel() * value.itemsize > _SMALL
                ):
                    then[name] = now.get(name)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """What the second pass changes is undone, or BatchNorm would count the batch twice."""
        containers = Containers(container for container, _ in self._attributes.contents + self._containers.contents)
        now = containers, self._generators.generators.snapshot(), capture_random()
        with self._buffers.preserved(self._block), restoring(*now):
            Snapshots(self._attributes, self._containers, self._copies, self._generators, self._random).restore()
            yield
