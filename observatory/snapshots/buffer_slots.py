"""Buffers by their module and name, since a forward pass may put another tensor in that place."""

from typing import Any

import torch
from torch import nn

Slot = tuple[nn.Module, str]


def slots_of(model: nn.Module) -> list[Slot]:
    return [(module, name) for module in model.modules() for name, _ in module._buffers.items()]


def buffer_in(slot: Slot) -> torch.Tensor:
    buffers, name = slot[0]._buffers, slot[1]  # TorchScript's have no get()
    return buffers[name] if name in buffers else None  # type: ignore[return-value]  # noqa: SIM401


def is_plain(buffer: Any) -> bool:
    is_dense = type(buffer) is torch.Tensor and buffer.layout == torch.strided
    return is_dense and not (buffer.is_meta or buffer.is_nested or buffer.is_quantized or buffer.is_inference())


def is_saved(slot: Slot) -> bool:
    return slot[1] not in slot[0]._non_persistent_buffers_set


def own_elements(buffer: torch.Tensor) -> tuple[slice, ...]:
    """An index that leaves out what `expand` repeats, since torch refuses to write to that."""
    return tuple(slice(None) if stride else slice(1) for stride in buffer.stride())


class Copies:
    """Of some buffers, as they are now."""

    def __init__(self, slots: list[Slot]) -> None:
        self._copies = [
            (slot, buffer, buffer.detach().clone()) for slot in slots if is_plain(buffer := buffer_in(slot))
        ]
        self._versions = {slot: buffer._version for slot, buffer, _ in self._copies}

    def drop_unchanged(self, larger_than: int) -> None:
        """Small ones are kept, since a write through `.data` leaves no trace."""
        changed = self.changed()
        self._copies = [kept for kept in self._copies if kept[2].nbytes <= larger_than or kept[0] in changed]

    def changed(self) -> list[Slot]:
        return [
            slot
            for slot, buffer, _ in self._copies
            if buffer_in(slot) is not buffer or buffer._version != self._versions[slot]
        ]

    def restore(self) -> None:
        put_back(self._copies)


def put_back(copies: list[tuple[Slot, torch.Tensor, torch.Tensor]]) -> None:
    for (module, name), buffer, copy in copies:
        module._buffers[name] = buffer
        if buffer.shape == copy.shape:
            own = own_elements(buffer)
            buffer.data[own].copy_(copy[own])  # through .data, so that a pending backward pass sees no change
        else:
            buffer.data = copy.to(buffer.device, copy=True)
