"""A snapshot, renewed in each step, of the buffers that a forward pass may change, such as BatchNorm's."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from observatory.compat.torch import version_of
from observatory.core.oom import is_oom
from observatory.probes.allocator import AllocatorProbe
from observatory.snapshots.buffer_slots import (
    BufferSnapshot,
    Slot,
    buffer_in,
    is_plain,
    is_saved,
    own_elements,
    put_back,
    slots_of,
)
from observatory.snapshots.containers import AttributeSnapshot
from observatory.snapshots.flat_buffer import FlatBuffer
from observatory.snapshots.snapshot import restoring

_BUDGET = 64 << 20
_DEVICE_SHARE, _LEAST_ON_DEVICE = 0.005, 32 << 10
_NO_VERSION = -1


class BufferBackup:
    """`capture` copies the buffers that can change, and `restore` puts them back.

    All buffers are *watched*: their identity and version show a change. Those that are copied are *tracked*. The first
    step tracks all, up to 64 MiB. After it the backup *settles*, and tracks only those that are persistent or have
    changed. A buffer that changes later is tracked from then on.

    The copies may take 0.5% of a device. Larger ones go to the host, which is a sync, so that is done only in the first
    step and after an out-of-memory error. Otherwise such buffers are only watched.
    """

    def __init__(self, model: nn.Module) -> None:
        self._tracked: list[Slot] = []
        self._watched: dict[Slot, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._missed_in: int | None = None  # the last step whose copy lacked a buffer that is known by now
        self._captured: list[torch.Tensor] | None = None  # the tracked buffers, if the last capture succeeded
        # A non-persistent buffer that is replaced is a cache. Its module's attributes, such as a length, go with it.
        self._transient: list[int] = []
        self._attributes: dict[int, AttributeSnapshot] = {}
        self.rewound: list[nn.Module] = []  # whose attributes the last `restore` has put back
        self._layout: object = None
        self._flat_buffers: list[tuple[FlatBuffer, list[int]]] = []  # with the indices of their buffers
        self._step: int | None = None
        self._is_current = False
        self._settled = self._has_failed = self._is_offloaded = False
        self._device_budgets: dict[torch.device, int] = {}
        self._scan(model)

    def follow(self, model: nn.Module, step: int) -> None:
        """Scans the model again before that step, since it may have gained or lost buffers."""
        self._settle_before(step)
        self._step = step - 1  # the last whose copy lacks the new ones, whether or not it made any
        self._scan(model)
        self._drop_copies()

    def _drop_copies(self) -> None:
        self._captured, self._layout, self._flat_buffers, self._attributes = None, None, [], {}

    def outdate(self) -> None:
        """Makes the next `capture` copy again, even within the same step."""
        self._is_current = False

    def _scan(self, model: nn.Module) -> None:
        registered = dict.fromkeys(slots_of(model))
        self._unfilled = [
            slot for slot in registered if buffer_in(slot) is None or nn.parameter.is_lazy(buffer_in(slot))
        ]
        self._tracked = [slot for slot in self._tracked if slot in registered]
        self._watched = {slot: known for slot, known in self._watched.items() if slot in registered}
        self._settled = False
        self._watch(self._unknown(registered))
        self._first_step: int | None = None  # in which these were all copied
        self.has_any = bool(self._watched or self._unfilled)

    def _unknown(self, slots: Iterable[Slot]) -> list[Slot]:
        return [slot for slot in slots if slot not in self._watched and is_plain(buffer_in(slot))]

    def _watch(self, slots: list[Slot]) -> None:
        self._watched |= {slot: _fingerprint(slot) for slot in slots}
        self._track(slots)
        if slots:
            self._missed_in = self._step

    def _track(self, slots: list[Slot]) -> None:
        """Smallest first. Those that find no room are watched for their next change."""
        device_only = self._settled and not self._has_failed
        room = (self._device_budget([*self._tracked, *slots]) if device_only else _BUDGET) - sum(
            map(_size, self._tracked)
        )
        for slot in sorted(slots, key=_size):
            room -= _size(slot)
            if room >= 0 or not _size(slot):
                self._tracked.append(slot)
            else:
                self._watched[slot] = _fingerprint(slot)

    def _device_budget(self, slots: list[Slot]) -> int:
        devices = {buffer.device for buffer in map(buffer_in, slots) if is_plain(buffer) and not buffer.is_cpu}
        for device in devices - self._device_budgets.keys():
            memory = (allocator := AllocatorProbe.of(device)) and allocator.read()
            share = int(_DEVICE_SHARE * memory.capacity) if memory and memory.capacity else _BUDGET
            self._device_budgets[device] = min(max(share, _LEAST_ON_DEVICE), _BUDGET)
        return min((self._device_budgets[device] for device in devices), default=_BUDGET)

    def make_room(self, shortfall: int) -> None:
        """After an out-of-memory error: offloads the copies for good, if they are large enough to have caused it."""
        self._has_failed = True
        if shortfall <= 2 * sum(
            copy.nbytes for flat, _ in self._flat_buffers for copy in flat.copies if not copy.is_cpu
        ):
            self._is_offloaded = True  # twice their size, since `restore_where` keeps as much again
            for place, (flat, indices) in enumerate(self._flat_buffers):
                self._flat_buffers[place] = (moved := _on_host(flat.copies)), indices
                moved.take(flat.copies)

    def _changed_untracked(self) -> list[Slot]:
        tracked = set(self._tracked)
        return [slot for slot in self._watched if slot not in tracked and self._has_changed(slot)]

    def knows(self, slot: Slot) -> bool:
        return slot in self._watched

    def listed(self) -> Iterator[torch.Tensor]:
        return filter(is_plain, map(buffer_in, self._watched))

    def capture(self, step: int) -> None:
        """Copies the tracked buffers. A second call in a step does nothing, so that several plugins can share it."""
        if step == self._step and self._is_current:
            return
        if not self._settled:
            self._settle_before(step)
            self._first_step = step
        if len(self._tracked) < len(self._watched) and (changed := self._changed_untracked()):
            self._track(changed)
            self._missed_in = self._step
        self._step, self._captured, self._is_current = step, None, True
        for _attempt in range(2):  # if both run out of memory there is no copy, and `had_all` says so
            try:
                self._captured = self._copy() if self._tracked else []
                return
            except Exception as error:
                if not is_oom(error):
                    raise

    def _settle_before(self, step: int) -> None:
        """Stops tracking the constants. A write through `.data` leaves the version as it is, so values are compared."""
        if self._settled or self._first_step in (None, step):
            return
        self._settled = True
        for flat, indices in self._flat_buffers if self._captured else ():
            for slot, copy in zip((self._tracked[index] for index in indices), flat.copies, strict=True):
                if not self._is_state(slot) and _differs(buffer_in(slot), copy):
                    self._watched[slot] = weakref.ref(buffer_in(slot)), _NO_VERSION
        self._tracked = list(filter(self._is_state, self._tracked))
        if not self._has_failed:
            state, self._tracked = self._tracked, []
            self._track(state)
        self._watch(self._unknown(self._unfilled))  # filled by a forward pass
        self._drop_copies()

    @torch.no_grad()
    def _copy(self) -> list[torch.Tensor]:
        buffers: list[Any] = list(map(buffer_in, self._tracked))
        layout = [(b.shape, b.dtype, b.device) if type(b) is torch.Tensor else None for b in buffers]
        if layout != self._layout:
            self._layout, self._flat_buffers, kinds = None, [], defaultdict(list)
            for index, buffer in enumerate(buffers):
                if is_plain(buffer):
                    kinds[buffer.dtype, buffer.device].append(index)
            fits = sum(map(_size, self._tracked)) <= self._device_budget(self._tracked)
            allocate = FlatBuffer if fits and not self._is_offloaded else _on_host
            self._flat_buffers = [(allocate([buffers[i] for i in indices]), indices) for indices in kinds.values()]
            self._transient = [index for index, slot in enumerate(self._tracked) if not is_saved(slot)]
            self._layout = layout
        self._attributes = {index: AttributeSnapshot([self._tracked[index][0]]) for index in self._transient}
        for flat, indices in self._flat_buffers:
            flat.take([buffers[index] for index in indices])
        return buffers

    def restore(self) -> None:
        """`had_all` then tells whether every buffer is back as it was."""
        captured = self._captured or []
        replaced = [
            index for index in self._attributes if captured and buffer_in(self._tracked[index]) is not captured[index]
        ]
        for index in replaced:
            self._attributes[index].restore()
        self.rewound = [self._tracked[index][0] for index in replaced]
        for flat, indices in self._flat_buffers if captured else ():
            self._put_back(flat, indices)

    def _put_back(self, flat: FlatBuffer, indices: list[int]) -> None:
        assert self._captured
        put_back([(self._tracked[i], self._captured[i], copy) for i, copy in zip(indices, flat.copies, strict=True)])

    def had_all(self) -> bool:
        """Whether the last copy captured every buffer that has changed. One that it missed is in the next."""
        self._tracked += self._changed_untracked()
        self._has_failed = True
        return not any(map(self._is_state, self._tracked[len(self._captured or ()) :]))

    def may_have_missed(self, model: nn.Module, step: int) -> bool:
        """Whether the copy of that step lacked a buffer, which may or may not have changed."""
        return (self._missed_in is not None and self._missed_in >= step) or bool(self._unknown(slots_of(model)))

    def restore_where(self, condition: torch.Tensor) -> None:
        """As `restore`, if a condition on the device is true. It causes no sync."""
        for flat, indices in self._flat_buffers if self._captured else ():
            if self._captured and flat.copies[0].device != condition.device:
                if not self._captured[indices[0]].is_cpu and flat.copies[0].is_cpu and condition:  # the offload synced
                    self._put_back(flat, indices)
                continue
            buffers, is_met = [buffer_in(self._tracked[index]) for index in indices], condition.bool()
            now = list(flat.copies)  # a copy stands in for a buffer that no longer fits its place
            for place, (buffer, copy) in enumerate(zip(buffers, flat.copies, strict=True)):
                if buffer is None or (buffer.shape, buffer.device) != (copy.shape, copy.device):
                    continue
                data = buffer.data  # which leaves its version as it is
                if data.dtype == copy.dtype and all(data.stride()):
                    now[place] = data
                else:
                    own = own_elements(data)
                    torch.where(is_met, copy[own].to(data.dtype), data[own], out=data[own])
            flat.restore_where(is_met, now)

    def preserved(self, called: nn.Module) -> contextlib.AbstractContextManager[None]:
        """For an extra forward pass of that module, which must leave no trace."""
        return restoring(BufferSnapshot(self._tracked + self._unknown(slots_of(called))))

    def copy_of(self, block: nn.Module) -> BufferSnapshot:
        """A snapshot of those of this module's buffers that can change."""
        own = dict.fromkeys(slots_of(block))
        return BufferSnapshot([slot for slot in self._tracked if slot in own] + self._unknown(own))

    def _is_state(self, slot: Slot) -> bool:
        """Whether it can change. The others are constants, such as rotary frequencies."""
        return is_saved(slot) or self._has_changed(slot)

    def _has_changed(self, slot: Slot) -> bool:
        (reference, version), buffer = self._watched[slot], buffer_in(slot)
        return buffer is None or reference() is not buffer or version_of(buffer) != version


def _on_host(tensors: list[torch.Tensor]) -> FlatBuffer:
    return FlatBuffer([torch.empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape) for tensor in tensors])


def _differs(buffer: torch.Tensor, copy: torch.Tensor) -> bool:
    try:
        return not torch.equal(buffer.to(copy.device), copy)
    except RuntimeError:  # out of memory
        return True


def _size(slot: Slot) -> int:
    return buffer.nbytes if is_plain(buffer := buffer_in(slot)) else 0


def _fingerprint(slot: Slot) -> tuple[weakref.ref[torch.Tensor], int]:
    return weakref.ref(buffer_in(slot)), version_of(buffer_in(slot))
