"""Buffers by their module and name, since a forward pass may put another tensor in that place."""

from typing import Any

import torch
from torch import nn

from observatory.compat.torch import buffer_table, is_persistent, version_of

Slot = tuple[nn.Module, str]


def slots_of(model: nn.Module) -> list[Slot]:
    return [(module, name) for module in model.modules() for name, _ in buffer_table(module).items()]


def buffer_in(slot: Slot) -> torch.Tensor:
    """None where the slot is empty or gone, which `is_plain` tells."""
    buffers, name = buffer_table(slot[0]), slot[1]  # TorchScript's have no get()
    return buffers[name] if name in buffers else None  # type: ignore[return-value]  # noqa: SIM401


def is_plain(buffer: Any) -> bool:
    """Whether it is a dense tensor that can be copied and written to."""
    is_dense = type(buffer) is torch.Tensor and buffer.layout == torch.strided
    return is_dense and not (buffer.is_meta or buffer.is_nested or buffer.is_quantized or buffer.is_inference())


def is_saved(slot: Slot) -> bool:
    return is_persistent(*slot)


def own_elements(buffer: torch.Tensor) -> tuple[slice, ...]:
    """An index that leaves out what `expand` repeats, since torch refuses to write to that."""
    return tuple(slice(None) if stride else slice(1) for stride in buffer.stride())


class BufferSnapshot:
    """A snapshot of some buffers."""

    def __init__(self, slots: list[Slot]) -> None:
        self._copies = [
            (slot, buffer, buffer.detach().clone()) for slot in slots if is_plain(buffer := buffer_in(slot))
        ]
        self._versions = {slot: version_of(buffer) for slot, buffer, _ in self._copies}

    def drop_unchanged(self, larger_than: int) -> None:
        """Frees the copies of large buffers that have not changed. Small ones stay: `.data` hides a write."""
        changed = self.changed()
        self._copies = [kept for kept in self._copies if kept[2].nbytes <= larger_than or kept[0] in changed]

    def changed(self) -> list[Slot]:
        return [
            slot
            for slot, buffer, _ in self._copies
            if buffer_in(slot) is not buffer or version_of(buffer) != self._versions[slot]
        ]

    def restore(self) -> None:
        put_back(self._copies)


def put_back(copies: list[tuple[Slot, torch.Tensor, torch.Tensor]]) -> None:
    """Each is a slot, the tensor that was in it, and a copy of that tensor's values."""
    for (module, name), buffer, copy in copies:
        buffer_table(module)[name] = buffer
        if buffer.shape == copy.shape:
            own = own_elements(buffer)
            buffer.data[own].copy_(copy[own])  # through .data, so that a pending backward pass sees no change
        else:
            buffer.data = copy.to(buffer.device, copy=True)
