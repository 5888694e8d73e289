"""In a process that trains again and again: frees what the last rounds left, and names what it cannot."""

import gc
import weakref
from collections import Counter, deque
from typing import Any

import torch

from observatory.core.settings import Settings
from observatory.core.text import counted, size
from observatory.memory.plugin import MemoryPlugin
from observatory.memory.remedies.optimizer_state import tensors_of
from observatory.probes.allocator import AllocatorProbe
from observatory.probes.holders import path_to
from observatory.probes.host import HostProbe

_WORTH_COLLECTING = 0.05  # of what is free
_NOTABLE, _GRAVE = 0.02, 0.25  # of the capacity
_MOST_NAMED = 3

_earlier: deque[weakref.ref[Any]] = deque(maxlen=256)  # models and optimizers


class EarlierRuns(MemoryPlugin):
    title = "Looking after earlier runs"
    in_evaluation = True

    @classmethod
    def before_run(cls, settings: Settings) -> None:
        """Building the callback is the last we hear before Trainer() moves the next model to the device."""
        if settings.allows("reclaim"):
            held = _bytes_by_device()
            if any(amount >= _WORTH_COLLECTING * _room_on(device, settings) for device, amount in held.items()):
                gc.collect()

    def on_attach(self) -> None:
        self._remember(self.loop.model)

    def on_train_start(self) -> None:
        """Trainer has collected garbage by now, so what is alive is held."""
        ours = [self.loop.model, self.loop.torch_optimizer]
        for owner in ours:
            self._remember(owner)
        capacity = self.gauges.used() + self.gauges.room()
        counted_already = {tensor.data_ptr() for owner in ours for tensor in _tensors(owner)}
        held = []
        for owner in _alive():
            tensors = {t.data_ptr(): t.nbytes for t in _tensors(owner) if t.device.type == self.run.device.type}
            if amount := sum(count for address, count in tensors.items() if address not in counted_already):
                held.append((amount, owner))
            counted_already |= tensors.keys()
        total = sum(amount for amount, _ in held)
        if total and total >= _NOTABLE * capacity:
            self._name(sorted(held, key=lambda entry: -entry[0]), total, capacity)

    def _remember(self, owner: object) -> None:
        if isinstance(owner, torch.nn.Module | torch.optim.Optimizer) and not any(ref() is owner for ref in _earlier):
            _earlier.append(weakref.ref(owner))

    def _name(self, held: list[tuple[int, Any]], total: int, capacity: int) -> None:
        holders = [
            f"{type(owner).__name__} ({size(amount)}) through {path_to(owner) or 'a reference that we cannot trace'}"
            for amount, owner in held[:_MOST_NAMED]
        ]
        models = sum(isinstance(owner, torch.nn.Module) for _, owner in held)
        self.report(
            "memory-retained",
            f"Earlier runs still hold {size(total)} on {self.run.device}, in {counted(len(held), 'object')}: "
            f"{'; '.join(holders)}.",
            "Nothing was changed.",
            severity=None if models > 1 or total >= _GRAVE * capacity else "info",  # one may well be a teacher
            held_bytes=total,
            holders=holders,
        )


def _alive() -> list[Any]:
    return [owner for reference in list(_earlier) if (owner := reference()) is not None]


def _bytes_by_device() -> Counter[torch.device]:
    held: Counter[torch.device] = Counter()
    for owner in _alive():
        for tensor in _tensors(owner):
            held[tensor.device] += tensor.nbytes
    return held


def _room_on(device: torch.device, settings: Settings) -> int:
    if (allocator := AllocatorProbe.of(device)) is None:
        return HostProbe(settings.host_memory_limit).room()
    memory = allocator.read()
    return memory.capacity - memory.allocated if memory and memory.capacity else 0


def _tensors(owner: Any) -> list[torch.Tensor]:
    found = [*owner.parameters(), *owner.buffers()] if isinstance(owner, torch.nn.Module) else tensors_of(owner)
    return [
        t
        for t in found
        if type(t) in (torch.Tensor, torch.nn.Parameter) and t.layout == torch.strided and not t.is_meta
    ]
