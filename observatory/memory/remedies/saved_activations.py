"""Moves activations that autograd has already saved to the host, and back when the backward pass reads them.

Nothing is hooked until memory is short. Tensors that the script's own saved-tensor hooks have packed are left to them.
"""

import contextlib
import weakref
from collections.abc import Iterable
from time import perf_counter

import torch
from torch import nn

from observatory.compat import dispatch
from observatory.compat.saved_tensors import Node, age_of, is_held_elsewhere, open_slots
from observatory.compat.torch import base_of, version_of
from observatory.core.oom import is_oom
from observatory.memory.gauges import Gauges
from observatory.probes import traffic
from observatory.probes.streams import side_stream

_SMALLEST = 1024  # bytes
_HOST_SHARE = 0.8  # of the host's free memory
_VISITED = "observatory"


class Block:
    """One storage, on the device or on the host. All its views move together, or nothing would be freed."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage: torch.UntypedStorage | None = storage
        self.host: torch.Tensor | None = None
        self.nbytes = storage.nbytes()


class _Saved:
    """What autograd keeps in place of a tensor. It skips the version check of a packed one, so that is made here."""

    def __init__(self, block: Block, tensor: torch.Tensor) -> None:
        self.block, self.view = block, (tensor.storage_offset(), tensor.shape, tensor.stride())
        self.version, self.witness = version_of(tensor), tensor.detach()
        self.witness.data = tensor.new_empty(0)  # it still shares the version, but not the memory


class SavedActivations:
    def __init__(self, gauges: Gauges) -> None:
        self._gauges, self._device = gauges, gauges.device
        self._resident = weakref.WeakValueDictionary[int, Block]()  # by their storages' ids, the oldest first
        self._offloaded = weakref.WeakSet[Block]()
        self._in_flight: list[torch.UntypedStorage] = []  # which the side stream may still read or write
        self._side: torch.Stream | None = None
        self.seconds = 0.0  # spent on the training thread, so far
        self.moved_bytes = 0  # to the host, so far

    @property
    def host_bytes(self) -> int:
        return sum(block.nbytes for block in self._offloaded)

    def take_over(self, ends: Iterable[Node | None]) -> None:
        """Packs what the graphs behind these nodes have saved, as far back as was not done before."""
        start, pending, nodes = perf_counter(), list(ends), []
        while pending:
            node = pending.pop()
            if node is not None and node.next_functions and _VISITED not in node.metadata:
                node.metadata[_VISITED] = True
                nodes.append(node)
                pending += (earlier for earlier, _ in node.next_functions)
        with dispatch.tracking_versions():
            for node in sorted(nodes, key=age_of):
                for slot in open_slots(node):
                    if self._is_movable(slot.data):
                        slot.register_hooks(self._pack, self._unpack)
        self.seconds += perf_counter() - start

    def offload(self, wanted: int, ahead: bool = False) -> list[Block]:
        """Moves the oldest, which are needed last, until that many bytes have gone or none is left.

        With `ahead` the device goes on computing meanwhile, and their memory is free only after `settle`.
        """
        start, room, blocks = perf_counter(), _HOST_SHARE * self._gauges.host_room(), []
        moved = 0
        for key, block in list(self._resident.items()):
            if moved >= wanted:
                break
            if block.storage is not None and moved + block.nbytes <= room and not is_held_elsewhere(block.storage):
                block.host, block.storage = self._download(block.storage, ahead), None
                del self._resident[key]
                self._offloaded.add(block)
                blocks.append(block)
                moved += block.nbytes
        self.moved_bytes += moved
        self._note("offload", moved, start)
        return blocks

    def prefetch(self, blocks: Iterable[Block]) -> None:
        """Starts to bring them back, as far as there is room."""
        self.settle()
        for block in blocks:
            try:
                with dispatch.unintercepted():
                    self._upload(block, ahead=True)
            except Exception as error:
                if not is_oom(error):
                    raise
                return

    def settle(self) -> bool:
        """Has the device, not the host, wait for the side stream. Returns whether that had anything to do."""
        in_flight, self._in_flight = self._in_flight, []
        if in_flight and self._side:
            torch.accelerator.current_stream(self._device).wait_stream(self._side)
        return bool(in_flight)

    def _is_movable(self, tensor: torch.Tensor) -> bool:
        """A weight stays anyway, and sharding swaps its data."""
        if type(tensor) is not torch.Tensor or isinstance(base_of(tensor), nn.Parameter):
            return False
        is_special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
        if is_special or tensor.layout != torch.strided or not dispatch.has_own_storage(tensor):
            return False
        is_here = tensor.device.type == self._device.type and tensor.device.index == (self._device.index or 0)
        return is_here and tensor.untyped_storage().nbytes() >= _SMALLEST

    def _pack(self, tensor: torch.Tensor) -> _Saved:
        storage = tensor.untyped_storage()
        return _Saved(self._resident.setdefault(id(storage), Block(storage)), tensor)

    def _unpack(self, saved: _Saved) -> torch.Tensor:
        if (version := version_of(saved.witness)) != saved.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                f"tensor of shape {list(saved.view[1])} is at version {version}; expected version {saved.version}."
            )
        storage = self._upload(saved.block)
        if any(storage is each for each in self._in_flight):
            self.settle()
        return saved.witness.new_empty(0).set_(storage, *saved.view)

    def _download(self, storage: torch.UntypedStorage, ahead: bool) -> torch.Tensor:
        source = torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
        if ahead and (side := self._side_stream()):
            with contextlib.suppress(RuntimeError):  # the host may refuse to pin more
                host = torch.empty(len(source), dtype=torch.uint8, device="cpu", pin_memory=True)
                return self._copy_aside(side, host, source, storage)
        return source.cpu()

    def _upload(self, block: Block, ahead: bool = False) -> torch.UntypedStorage:
        if block.storage is None:
            assert block.host is not None
            start = perf_counter()
            if not ahead:
                self.settle()  # its download may be under way
            target = torch.empty(block.nbytes, dtype=torch.uint8, device=self._device)
            storage = target.untyped_storage()
            if ahead and (side := self._side_stream()):
                self._copy_aside(side, target, block.host, storage)
            else:
                target.copy_(block.host, non_blocking=bool(self._side) and block.host.is_pinned())
            block.storage, block.host, self._resident[id(storage)] = storage, None, block
            self._offloaded.discard(block)
            self._note("onload", block.nbytes, start)
        return block.storage

    def _side_stream(self) -> torch.Stream | None:
        self._side = self._side or side_stream(self._device)
        return self._side

    def _copy_aside(
        self, side: torch.Stream, target: torch.Tensor, source: torch.Tensor, on_device: torch.UntypedStorage
    ) -> torch.Tensor:
        side.wait_stream(torch.accelerator.current_stream(self._device))
        self._in_flight.append(on_device)
        with side:
            return target.copy_(source, non_blocking=True)

    def _note(self, direction: str, moved: int, start: float) -> None:
        seconds = perf_counter() - start
        self.seconds += seconds
        traffic.note("activations", direction, moved, seconds)
