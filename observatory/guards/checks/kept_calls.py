"""The inputs of the last few steps' forward passes, in bounded memory."""

import copy
import weakref
from collections import UserDict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from observatory.core.events import DeviceMemory
from observatory.probes.batches import shallow_copy
from observatory.snapshots.random_state import RandomState

_MOST_CALLS = 1024
_HOST_BUDGET = 16 << 20  # bytes, of one step
_DEVICE_SHARE = 0.0005
_PLAIN = (int, float, str, bytes, type(None), torch.dtype, torch.device)


class KeptCall(NamedTuple):
    step: int
    random: RandomState | None  # at the start of that step
    function: Callable[[Any], Any]
    inputs: Any

    def again(self) -> Any:
        """On copies of its inputs. Raises ReferenceError if they were too large to keep, and are gone."""
        return self.function(_mapped(self.inputs, _copied))


class _Weak(weakref.ref[Any]):
    """Stands for an input that only lives as long as the script holds it."""


class KeptCalls:
    def __init__(self, lag: int) -> None:
        """`lag` is the number of steps, after which one may still be asked for."""
        self._lag = lag
        self._calls: deque[tuple[Any, ...]] = deque(maxlen=_MOST_CALLS)  # the fields of KeptCall, which is slow to make
        self._is_small, self._has_graph, self._measured, self._bytes = True, False, 0, 0

    def measure(self, step: int, inputs: Any, memory: DeviceMemory | None) -> None:
        """For sampled steps. The steps between are taken to be alike."""
        if step != self._measured:
            self._measured, self._bytes = step, 0
        leaves: list[Any] = []
        _mapped(inputs, leaves.append)
        self._is_small &= all(isinstance(leaf, torch.Tensor) for leaf in leaves)  # a cache may hold any amount
        if self._is_small:
            self._has_graph |= any(leaf.grad_fn is not None for leaf in leaves)
            self._bytes += sum(leaf.numel() * leaf.itemsize for leaf in leaves)
            capacity = 0 if all(leaf.is_cpu for leaf in leaves) else memory and memory.capacity
            self._is_small = self._bytes <= (capacity * _DEVICE_SHARE if capacity else _HOST_BUDGET)

    def add(self, step: int, random: RandomState | None, function: Callable[[Any], Any], inputs: Any) -> None:
        calls = self._calls
        while calls and calls[0][0] < step - self._lag:
            calls.popleft()
        if not self._is_small or self._has_graph:
            inputs = _mapped(inputs, _detached if self._is_small else _weakly)
        elif type(inputs) is not tuple:  # a model may pop its labels
            inputs = inputs.copy() if type(inputs) is dict else shallow_copy(inputs)
        calls.append((step, random, function, inputs))

    def of(self, step: int) -> list[KeptCall]:
        return [KeptCall(*call) for call in self._calls if call[0] == step]

    def end_step(self, step: float) -> None:
        while self._calls and self._calls[0][0] <= step - self._lag:
            self._calls.popleft()


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Copies its containers. A list that begins with a number or a text is taken to hold no tensor."""
    kind = type(value)
    if kind is dict:
        return {key: _mapped(item, change) for key, item in value.items()}
    if isinstance(value, UserDict) and (copied := shallow_copy(value)) is not value:  # such as a tokenizer's batch
        vars(copied)["data"] = _mapped(value.data, change)
        return copied
    if kind is list and value and isinstance(value[0], int | float | str):
        return list(value)
    if kind in (list, tuple):
        return kind(_mapped(item, change) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return tuple.__new__(kind, [_mapped(item, change) for item in value])
    return value if isinstance(value, _PLAIN) else change(value)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _weakly(value: Any) -> Any:
    return _Weak(value) if type(value).__weakrefoffset__ else value


def _copied(value: Any) -> Any:
    if isinstance(value, _Weak) and (value := value()) is None:
        raise ReferenceError
    if isinstance(value, torch.Tensor):
        return value.detach().requires_grad_(value.requires_grad).clone()
    return copy.deepcopy(value)
