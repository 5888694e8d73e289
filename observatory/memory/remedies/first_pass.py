"""A block as it was when its forward pass began, so that checkpointing computes the same function again."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from observatory.snapshots.buffers import BufferBackup
from observatory.snapshots.containers import contents_of, refill, small_containers
from observatory.snapshots.own_generators import OwnGenerators
from observatory.snapshots.random_state import capture_random

_SMALL = 16 << 10  # bytes


class FirstPass:
    """torch itself puts back only its own random state.

    A module's attributes hold its switches, such as an active adapter, and in dicts its hooks and weights.
    """

    def __init__(self, block: nn.Module, buffers: BufferBackup) -> None:
        self._block, self._attributes = block, contents_of(map(vars, block.modules()))
        held = (value for _, attributes in self._attributes for value in attributes.values())
        self._containers = contents_of(small_containers(held))
        self._buffers, self._copies = buffers, buffers.copy_of(block)
        self._generators = OwnGenerators.of_model(block)
        self._random, self._states = capture_random(), self._generators.states()

    def end(self) -> None:
        """Lets go of what is large, and is a constant or the result of an earlier pass, such as an attention map."""
        self._copies.drop_unchanged(larger_than=_SMALL)
        for now, then in self._attributes:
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
        then = self._attributes + self._containers
        with self._buffers.preserved(self._block), contextlib.ExitStack() as undo:
            undo.callback(refill, contents_of(container for container, _ in then))
            refill(then)
            self._copies.put_back()
            undo.callback(self._generators.restore, self._generators.states())
            self._generators.restore(self._states)
            now = capture_random()
            if now.python is not self._random.python or now.numpy is not self._random.numpy:
                undo.callback(now.restore)
                self._random.restore()
            yield
