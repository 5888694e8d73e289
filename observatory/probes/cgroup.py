"""The memory limits of this process's control group and of those above it, in v1 and v2."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_UNLIMITED = 1 << 60


class _Files(NamedTuple):
    limit: str
    usage: str
    cache: tuple[str, ...]


_V1 = _Files("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))
_V2 = _Files("memory.max", "memory.current", ("inactive_file", "active_file", "slab_reclaimable"))


class CgroupProbe:
    def __init__(self, proc: Path = Path("/proc/self")) -> None:
        try:
            self._groups = list(_groups(proc))
        except (OSError, ValueError):
            self._groups = []

    def read(self) -> Iterator[tuple[int, int]]:
        """Yields (used, limit) for each limited group. Page cache is left out: the kernel drops it before it kills."""
        for folder, files in self._groups:
            try:
                text = (folder / files.limit).read_text().strip()
                if text == "max" or int(text) >= _UNLIMITED:
                    continue
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cache = sum(int(stat.get(key, 0)) for key in files.cache)
                yield max(int((folder / files.usage).read_text()) - cache, 0), int(text)
            except (OSError, ValueError):
                continue


def _groups(proc: Path) -> Iterator[tuple[Path, _Files]]:
    paths = {}
    for line in (proc / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in (proc / "mountinfo").read_text().splitlines():
        mount, _, source = line.partition(" - ")
        kind, options = source.split()[0], source.split()[-1]
        if kind not in paths or (kind == "cgroup" and "memory" not in options.split(",")):
            continue
        root, point = (Path(_unescaped(field)) for field in mount.split()[3:5])
        # A container sees its own group at the mount point, whatever path it has on the host.
        inner = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else Path()
        files = _V1 if kind == "cgroup" else _V2
        for group in (inner, *inner.parents):
            if (point / group / files.limit).exists():
                yield point / group, files


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
