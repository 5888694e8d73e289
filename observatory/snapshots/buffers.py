"""A copy of the buffers that a forward pass may change, such as BatchNorm's statistics."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from observatory.core.oom import is_oom
from observatory.probes.allocator import AllocatorProbe
from observatory.snapshots.buffer_slots import (
    Copies,
    Slot,
    buffer_in,
    is_plain,
    is_saved,
    own_elements,
    put_back,
    slots_of,
)
from observatory.snapshots.flat_buffer import FlatBuffer
from observatory.snapshots.module_state import Bindings

_BUDGET = 64 << 20
_DEVICE_SHARE, _LEAST_ON_DEVICE = 0.005, 32 << 10
_NO_VERSION = -1


class BufferBackup:
    """Copies the buffers that are saved or seen to change, up to 64 MiB, and any other once it has been missed.

    The copies may take a two-hundredth of a device. More go to the host, which makes the step wait for them, so that is
    done only in the first steps, and after a failure. Otherwise such buffers go without a copy.
    """

    def __init__(self, model: nn.Module) -> None:
        self._tracked: list[Slot] = []
        self._watched: dict[Slot, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._missed_in: int | None = None  # the last step whose copy lacked a buffer that is known by now
        self._held: list[torch.Tensor] | None = None  # the tracked buffers, if the last capture succeeded
        # An unsaved buffer that is replaced is a cache, and its module's attributes say what it is for.
        self._unsaved: list[int] = []
        self._beside: dict[int, Bindings] = {}
        self.rewound: list[nn.Module] = []  # whose attributes the last `restore` has put back
        self._layout: object = None
        self._shelves: list[tuple[FlatBuffer, list[int]]] = []  # with the indices of their buffers
        self._step: int | None = None
        self._is_current = False
        self._settled = self._has_failed = self._left_device = False
        self._device_budgets: dict[torch.device, int] = {}
        self._list(model)

    def follow(self, model: nn.Module, step: int) -> None:
        """Before that step, where the model may have gained or lost some."""
        self._settle_before(step)
        self._step = step - 1  # the last whose copy lacks the new ones, whether or not it made any
        self._list(model)
        self._drop_copies()

    def _drop_copies(self) -> None:
        self._held, self._layout, self._shelves, self._beside = None, None, [], {}

    def outdate(self) -> None:
        """The next capture is made even if it is for the same step."""
        self._is_current = False

    def _list(self, model: nn.Module) -> None:
        registered = dict.fromkeys(slots_of(model))
        self._unfilled = [
            slot for slot in registered if buffer_in(slot) is None or nn.parameter.is_lazy(buffer_in(slot))
        ]
        self._tracked = [slot for slot in self._tracked if slot in registered]
        self._watched = {slot: known for slot, known in self._watched.items() if slot in registered}
        self._settled = False
        self._take_on(self._unknown(registered))
        self._first_step: int | None = None  # in which these were all copied
        self.has_any = bool(self._watched or self._unfilled)

    def _unknown(self, slots: Iterable[Slot]) -> list[Slot]:
        return [slot for slot in slots if slot not in self._watched and is_plain(buffer_in(slot))]

    def _take_on(self, slots: list[Slot]) -> None:
        self._watched |= {slot: _fingerprint(slot) for slot in slots}
        self._admit(slots)
        if slots:
            self._missed_in = self._step

    def _admit(self, slots: list[Slot]) -> None:
        """Smallest first. Those that find no room are watched for their next change."""
        is_sparing = self._settled and not self._has_failed
        room = (self._device_budget([*self._tracked, *slots]) if is_sparing else _BUDGET) - sum(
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
        """After an out-of-memory error. Copies that are enough to have caused it go to the host, for good."""
        self._has_failed = True
        if shortfall <= 2 * sum(copy.nbytes for shelf, _ in self._shelves for copy in shelf.copies if not copy.is_cpu):
            self._left_device = True  # twice their size, since `restore_where` keeps as much again
            for place, (shelf, indices) in enumerate(self._shelves):
                self._shelves[place] = (moved := _on_host(shelf.copies)), indices
                moved.take(shelf.copies)

    def _changed_untracked(self) -> list[Slot]:
        tracked = set(self._tracked)
        return [slot for slot in self._watched if slot not in tracked and self._has_changed(slot)]

    def knows(self, slot: Slot) -> bool:
        return slot in self._watched

    def listed(self) -> Iterator[torch.Tensor]:
        return filter(is_plain, map(buffer_in, self._watched))

    def capture(self, step: int) -> None:
        """Until `outdate`, it does nothing the second time in a step, so that several guards can share it."""
        if step == self._step and self._is_current:
            return
        if not self._settled:
            self._settle_before(step)
            self._first_step = step
        if len(self._tracked) < len(self._watched) and (changed := self._changed_untracked()):
            self._admit(changed)
            self._missed_in = self._step
        self._step, self._held, self._is_current = step, None, True
        for _attempt in range(2):
            try:
                self._held = self._take() if self._tracked else []
                return
            except Exception as error:
                if not is_oom(error):
                    raise

    def _settle_before(self, step: int) -> None:
        """Lets go of the constants. A write through `.data` leaves the version as it is, so values are compared too."""
        if self._settled or self._first_step in (None, step):
            return
        self._settled = True
        for shelf, indices in self._shelves if self._held else ():
            for slot, copy in zip((self._tracked[index] for index in indices), shelf.copies, strict=True):
                if not self._is_state(slot) and _differs(buffer_in(slot), copy):
                    self._watched[slot] = weakref.ref(buffer_in(slot)), _NO_VERSION
        self._tracked = list(filter(self._is_state, self._tracked))
        if not self._has_failed:
            state, self._tracked = self._tracked, []
            self._admit(state)
        self._take_on(self._unknown(self._unfilled))  # filled by a forward pass
        self._drop_copies()

    @torch.no_grad()
    def _take(self) -> list[torch.Tensor]:
        buffers: list[Any] = [m._buffers[n] if n in m._buffers else None for m, n in self._tracked]  # noqa: SIM401
        layout = [(b.shape, b.dtype, b.device) if type(b) is torch.Tensor else None for b in buffers]
        if layout != self._layout:
            self._layout, self._shelves, kinds = None, [], defaultdict(list)
            for index, buffer in enumerate(buffers):
                if is_plain(buffer):
                    kinds[buffer.dtype, buffer.device].append(index)
            fits = sum(map(_size, self._tracked)) <= self._device_budget(self._tracked)
            shelve = FlatBuffer if fits and not self._left_device else _on_host
            self._shelves = [(shelve([buffers[i] for i in indices]), indices) for indices in kinds.values()]
            self._unsaved = [index for index, slot in enumerate(self._tracked) if not is_saved(slot)]
            self._layout = layout
        self._beside = {index: Bindings([self._tracked[index][0]]) for index in self._unsaved}
        for shelf, indices in self._shelves:
            shelf.take([buffers[index] for index in indices])
        return buffers

    def restore(self) -> None:
        """`had_all` then tells whether every buffer is back as it was."""
        held = self._held or []
        replaced = [index for index in self._beside if held and buffer_in(self._tracked[index]) is not held[index]]
        for index in replaced:
            self._beside[index].restore()
        self.rewound = [self._tracked[index][0] for index in replaced]
        for shelf, indices in self._shelves if held else ():
            self._put_back(shelf, indices)

    def _put_back(self, shelf: FlatBuffer, indices: list[int]) -> None:
        assert self._held
        put_back([(self._tracked[i], self._held[i], copy) for i, copy in zip(indices, shelf.copies, strict=True)])

    def had_all(self) -> bool:
        """Whether the last copy held every buffer that has changed. One that it missed is in the next."""
        self._tracked += self._changed_untracked()
        self._has_failed = True
        return not any(map(self._is_state, self._tracked[len(self._held or ()) :]))

    def may_have_missed(self, model: nn.Module, step: int) -> bool:
        """Whether the copy of that step lacked a buffer, which may or may not have changed."""
        return (self._missed_in is not None and self._missed_in >= step) or bool(self._unknown(slots_of(model)))

    def restore_where(self, condition: torch.Tensor) -> None:
        """As `restore`, on a condition that lives on the device and is not waited for."""
        for shelf, indices in self._shelves if self._held else ():
            if self._held and shelf.copies[0].device != condition.device:
                if not self._held[indices[0]].is_cpu and shelf.copies[0].is_cpu and condition:  # it has waited already
                    self._put_back(shelf, indices)
                continue
            buffers, is_met = [buffer_in(self._tracked[index]) for index in indices], condition.bool()
            now = list(shelf.copies)  # a copy stands in for a buffer that no longer fits its place
            for place, (buffer, copy) in enumerate(zip(buffers, shelf.copies, strict=True)):
                if buffer is None or (buffer.shape, buffer.device) != (copy.shape, copy.device):
                    continue
                data = buffer.data  # which leaves its version as it is
                if data.dtype == copy.dtype and all(data.stride()):
                    now[place] = data
                else:
                    own = own_elements(data)
                    torch.where(is_met, copy[own].to(data.dtype), data[own], out=data[own])
            shelf.restore_where(is_met, now)

    @contextlib.contextmanager
    def preserved(self, called: nn.Module) -> Iterator[None]:
        """For an extra forward pass, which must leave no trace."""
        copies = Copies(self._tracked + self._unknown(slots_of(called)))
        try:
            yield
        finally:
            copies.restore()

    def copy_of(self, block: nn.Module) -> Copies:
        own = dict.fromkeys(slots_of(block))
        return Copies([slot for slot in self._tracked if slot in own] + self._unknown(own))

    def _is_state(self, slot: Slot) -> bool:
        """Others are constants, such as rotary frequencies."""
        return is_saved(slot) or self._has_changed(slot)

    def _has_changed(self, slot: Slot) -> bool:
        (reference, version), buffer = self._watched[slot], buffer_in(slot)
        return buffer is None or reference() is not buffer or buffer._version != version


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
    return weakref.ref(buffer_in(slot)), buffer_in(slot)._version
