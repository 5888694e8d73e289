"""Gives back memory that nothing needs, and measures how much each way of doing so freed."""

import contextlib
import ctypes
import gc
import sys
from typing import Any, NamedTuple

from observatory.compat.torch import empty_cache
from observatory.core.text import size
from observatory.probes.allocator import AllocatorProbe
from observatory.probes.host import HostProbe


class Reclaimed(NamedTuple):
    """In bytes."""

    garbage: int  # on the device; on the host where that is the device
    cache: int
    host_heap: int

    def __str__(self) -> str:
        means = ("Collecting garbage", "clearing the allocator's cache", "trimming the host heap")
        return ", ".join(f"{name} freed {size(freed)}" for name, freed in zip(means, self, strict=True))

    def evidence(self) -> dict[str, Any]:
        return {f"{name}_bytes": freed for name, freed in self._asdict().items()}


def reclaim(allocator: AllocatorProbe | None, host: HostProbe | None, collect: bool = True) -> Reclaimed:
    def measure() -> tuple[int, int, int]:
        memory = allocator.read() if allocator else None
        private = host.private_bytes() if host else 0
        return (memory.allocated, memory.reserved or 0, private) if memory else (private, 0, private)

    before = measure()
    if collect:
        gc.collect()
    collected = measure()
    if allocator:
        empty_cache(allocator.device)
    cleared = measure()
    _trim_host_heap()
    freed = before[0] - collected[0], collected[1] - cleared[1], cleared[2] - measure()[2]
    if allocator:  # on an accelerator, host garbage is booked with the heap
        freed = freed[0], freed[1], freed[2] + before[2] - collected[2]
    return Reclaimed(*(max(amount, 0) for amount in freed))


def _trim_host_heap() -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):  # musl has no malloc_trim
            ctypes.CDLL(None).malloc_trim(0)
