"""The host's memory against the limit that would really end this process."""

import contextlib
import os
import sys
from collections.abc import Iterator

import psutil

from observatory.core.events import HostMemory
from observatory.probes.cgroup import CgroupProbe

if sys.platform != "win32":
    import resource

    _PAGE = resource.getpagesize()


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
