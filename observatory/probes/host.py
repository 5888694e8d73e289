"""The host's memory against the limit that would really end this process."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator

import psutil

from observatory.core.events import HostMemory
from observatory.probes.cgroup import CgroupProbe

if sys.platform != "win32":
    import resource

    _PAGE = resource.getpagesize()

_SHARED = ("ram", "cgroup")  # the other limits are each process's own
_LOCAL_WORLD_SIZES = (
    "LOCAL_WORLD_SIZE",  # torchrun and accelerate
    "LOCAL_SIZE",  # DeepSpeed
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",  # as "8(x2),4", the fullest nodes first
)


def local_world_size() -> int:
    """The number of ranks on this node, as their launcher gives it."""
    stated = (re.match(r"[1-9]\d*", os.environ.get(name, "")) for name in _LOCAL_WORLD_SIZES)
    return next((int(match[0]) for match in stated if match), 1)


class HostProbe:
    def __init__(self, stated_limit: int | None = None, cgroups: CgroupProbe | None = None) -> None:
        self._process = psutil.Process()
        self._stated_limit = stated_limit
        self._cgroups = cgroups or CgroupProbe()

    def read(self) -> HostMemory:
        """Against the limit with the least room left."""
        own = self._process.memory_info()
        used, limit, source = min(self._limits(own), key=lambda candidate: candidate[1] - candidate[0])
        return HostMemory(own.rss, used, limit, source)

    def room(self) -> int:
        """What this rank may still take. The ranks of a node run short together, so each counts only its share."""
        ranks, limits = local_world_size(), self._limits(self._process.memory_info())
        return min((limit - used) // (ranks if source in _SHARED else 1) for used, limit, source in limits)

    def private_bytes(self) -> int:
        """Resident and backed by no file, so a memory-mapped dataset does not count. Cheap enough for every step."""
        if sys.platform != "linux":
            return int(self._process.memory_info().rss)
        descriptor = os.open("/proc/self/statm", os.O_RDONLY)
        try:
            _, resident, shared = os.read(descriptor, 128).split()[:3]
        finally:
            os.close(descriptor)
        return (int(resident) - int(shared)) * _PAGE

    def _limits(self, own: tuple[int, ...]) -> Iterator[tuple[int, int, str]]:
        ram = psutil.virtual_memory()
        yield ram.total - ram.available, ram.total, "ram"
        for used, limit in self._cgroups.read():
            yield used, limit, "cgroup"
        if self._stated_limit:
            yield self.private_bytes(), self._stated_limit, "setting"
        if sys.platform == "linux":
            for kind, field in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
                with contextlib.suppress(AttributeError):
                    if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                        yield getattr(own, field), limit, "rlimit"
