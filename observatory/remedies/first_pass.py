"""A block as it was when its forward pass began, so that checkpointing computes the same function again."""

import contextlib
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

from torch import nn

from observatory.remedies.buffers import BufferBackup
from observatory.remedies.own_generators import OwnGenerators
from observatory.remedies.random_state import capture_random

_CONTAINERS = frozenset((dict, OrderedDict, list, set, deque))
_LONGEST = 4096  # a longer one is data


class FirstPass:
    """torch itself puts back only its own random state.

    A module's attributes hold its switches, such as an active adapter, and in dicts its hooks and weights.
    """

    def __init__(self, block: nn.Module, buffers: BufferBackup) -> None:
        self._attributes = {module: _copy(vars(module)) for module in block.modules()}
        self._buffers, self._put_buffers_back = buffers, buffers.copy_of(self._attributes)
        self._generators = OwnGenerators.of_model(block)
        self._random, self._states = capture_random(), self._generators.states()

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """What the second pass changes is undone, or BatchNorm would count the batch twice."""
        with self._buffers.preserved(), contextlib.ExitStack() as undo:
            for module, attributes in self._attributes.items():
                undo.callback(_replace, module, vars(module).copy())
                _replace(module, _copy(attributes))
            self._put_buffers_back()
            undo.callback(self._generators.restore, self._generators.states())
            self._generators.restore(self._states)
            now = capture_random()
            if now.python is not self._random.python or now.numpy is not self._random.numpy:
                undo.callback(now.restore)
                self._random.restore()
            yield


def _copy(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value.copy() if type(value) in _CONTAINERS and len(value) <= _LONGEST else value
        for name, value in attributes.items()
    }


def _replace(module: nn.Module, attributes: dict[str, Any]) -> None:
    own = vars(module)
    own.update(attributes)
    for name in own.keys() - attributes.keys():
        del own[name]
