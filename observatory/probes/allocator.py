"""The device allocator's statistics. Reading these host-side counters waits for nothing, and resets nothing."""

import functools
import re
from typing import Any

import torch

from observatory.compat.torch import allocator_stats
from observatory.core.events import DeviceMemory
from observatory.core.oom import refusals_seen
from observatory.probes.pacing import Paced

_AMOUNT = r"([\d.]+) (bytes|[KMG]iB) is "
_IN_MESSAGE = re.compile(f"{_AMOUNT}allocated by PyTorch"), re.compile(f"{_AMOUNT}reserved by PyTorch but unallocated")


class AllocatorProbe:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._seen_before = refusals_seen()
        self._backend = torch.get_device_module(device)
        self._index = device.index or 0
        self._is_mps = device.type == "mps"
        self._ceiling = Paced(functools.partial(_ceiling, self._backend, self._index))
        first = self._stats()
        self._retries, self._ooms = first.get("num_alloc_retries", 0), first.get("num_ooms", 0)

    @classmethod
    def of(cls, device: torch.device) -> "AllocatorProbe | None":
        return None if device.type in ("cpu", "meta", "xla") else cls(device)

    def read(self, fresh: bool = False) -> DeviceMemory | None:
        """Retries and OOMs count from the start of the run."""
        if self._is_mps:
            allocated, reserved = torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
            return DeviceMemory(allocated, reserved, capacity=torch.mps.recommended_max_memory())
        if not (stats := self._stats()):
            return None
        allocated_bytes = stats["allocated_bytes"]["all"]
        return DeviceMemory(
            allocated_bytes["current"],
            stats["reserved_bytes"]["all"]["current"],
            allocated_bytes["peak"],
            self._ceiling(fresh),
            max(stats["num_alloc_retries"] - self._retries, 0),
            max(stats["num_ooms"] - self._ooms, 0),
        )

    def read_at(self, error: BaseException) -> DeviceMemory | None:
        """The memory as it was when this out-of-memory error was raised.

        Only its message says so: by now autograd has freed the tensors of a backward pass, and they look like cache.
        """
        if (memory := self.read(fresh=True)) is None:
            return None
        found = (pattern.search(str(error)) for pattern in _IN_MESSAGE)
        amounts = [round(float(match[1]) * 1024 ** "bKMG".index(match[2][0])) for match in found if match]
        if len(amounts) < len(_IN_MESSAGE):
            return memory._replace(reserved=None)
        return memory._replace(allocated=amounts[0], reserved=sum(amounts))

    def unseen_refusals(self) -> int:
        """Counts the failed allocations of this run that none of our handlers saw as an error."""
        memory = self.read()
        return max((memory.ooms or 0) - (refusals_seen() - self._seen_before), 0) if memory else 0

    def held_by_others(self) -> int | None:
        """The bytes that other processes hold, and this one's context and libraries."""
        memory, room = self.read(), _free_and_total(self._index)
        return max(room[1] - room[0] - (memory.reserved or 0), 0) if memory and room else None

    def _stats(self) -> dict[str, Any]:
        return {} if self._is_mps else _nested_stats(self._backend, self._index)


def _nested_stats(backend: Any, index: int) -> dict[str, Any]:
    is_initialized = getattr(backend, "is_initialized", lambda: True)()  # asking an idle one would create a context
    return allocator_stats(index) if is_initialized else {}


def _free_and_total(index: int) -> tuple[int, int] | None:
    try:
        return torch.accelerator.get_memory_info(index)
    except RuntimeError:
        return None


def _ceiling(backend: Any, index: int) -> int | None:
    """The most that this process's allocator can hold, given other processes and its own memory fraction."""
    if not (room := _free_and_total(index)):
        return None
    free, total = room
    reserved: int = _nested_stats(backend, index)["reserved_bytes"]["all"]["current"]
    fraction = getattr(backend, "get_per_process_memory_fraction", lambda _: 1.0)(index)
    return min(free + reserved, int(total * fraction))
