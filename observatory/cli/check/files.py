"""Keeps a checked script from changing the files that were there, and notes those that it leaves of its training."""

import builtins
import functools
import hashlib
import io
import json
import os
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from observatory.cli.check.outcome import Order
from observatory.core.patching import Call, Patches

JOURNAL = "created"
_CACHES = ("__pycache__", ".cache", ".triton", ".nv")
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR")
_EVENTS = frozenset(("open", "os.mkdir", "os.remove", "os.rename", "os.truncate", "shutil.rmtree"))


class _Builtin(functools.partial[Any]):
    """It pickles by its name, or `datasets` would not find its cache for a function that opens a file."""

    def __reduce__(self) -> str:
        return "open"

    def __get__(self, instance: object, kind: object = None) -> "_Builtin":
        return self


class FileGuard:
    def __init__(self, order: Order, stop: Callable[[str], NoReturn]) -> None:
        self._order, self._stop = order, stop
        self.has_trained = False  # what a script makes before that, such as a download, is left to it
        self._shadows: dict[str, str] = {}

    def hook(self, patches: Patches) -> None:
        opening = functools.update_wrapper(_Builtin(self._open, open), open)
        for module in {builtins, io, sys.modules[open.__module__]}:
            patches.set(module, "open", opening)
        sys.addaudithook(self._audit)

    def for_saving(self, file: Any) -> Any:
        """Where weights are to go that are saved before training. Those writers pass Python's `open` by."""
        if (path := self._watched(file)) is None:
            return file
        if not self._was_there(path):
            self._note(path)
            return file
        return self._shadow(path)

    def is_scripts_file(self, file: Any) -> bool:
        name = file if isinstance(file, str | bytes | os.PathLike) else getattr(file, "name", None)
        return name in self._shadows.values() or self._watched(name) is not None

    def _open(self, call: Call, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """A file that was there, such as a log, is written as a copy, which this process also reads from then on."""
        writes = "w" in mode or "a" in mode
        if (writes or self._shadows) and (path := self._watched(file)):
            if path in self._shadows:
                file = self._shadows[path]
            elif writes and self._was_there(path):
                file = self._shadow(path)
        return call(file, mode, *args, **kwargs)

    def _shadow(self, path: str) -> str:
        name = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
        return self._shadows.setdefault(path, os.path.join(self._order.folder, f"shadow-{name}"))

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        if event == "open":
            changed = args[:1] if args[2] & (os.O_WRONLY | os.O_TRUNC) else ()
        elif event in ("os.remove", "os.mkdir") and args[-1] not in (None, -1):  # within a tree that we have heard of
            changed = ()
        else:
            changed = args[:2] if event == "os.rename" else args[:1]
        for place, path in enumerate(map(self._watched, changed)):
            if path and event != "os.mkdir" and any(map(self._was_there, _files_under(path))):
                self._stop(f"it was about to delete or replace {path}")
            is_made = event in ("open", "os.mkdir") or place == 1
            if path and is_made and self.has_trained and not os.path.lexists(path):
                self._note(path)

    def _watched(self, file: Any) -> str | None:
        """Its absolute path, unless it is a descriptor, a lock or a part of a cache."""
        if not isinstance(file, str | bytes | os.PathLike):
            return None
        path = os.path.abspath(os.fsdecode(file))
        caches = filter(None, (self._order.folder, "/dev", "/proc", *map(os.environ.get, _CACHE_VARIABLES)))
        if path.endswith(".lock") or any(path.startswith(os.path.abspath(each) + os.sep) for each in caches):
            return None
        parts = path.split(os.sep)
        return None if any(part in _CACHES or part.startswith("torchinductor_") for part in parts) else path

    def _was_there(self, path: str) -> bool:
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return False
        return stat.S_ISREG(status.st_mode) and status.st_ctime < self._order.began

    def _note(self, path: str) -> None:
        if not os.path.lexists(path):
            with open(os.path.join(self._order.folder, JOURNAL), "a") as journal:
                journal.write(json.dumps(path) + "\n")


def _files_under(path: str) -> Iterator[str]:
    yield path
    for folder, _, names in os.walk(path):
        yield from (os.path.join(folder, name) for name in names)


def remove_created(folder: Path) -> None:
    """A folder goes only if it is empty, since another program may have written there."""
    journal = folder / JOURNAL
    for line in reversed(journal.read_text().splitlines() if journal.exists() else []):
        try:
            (os.rmdir if os.path.isdir(path := json.loads(line)) else os.remove)(path)
        except (OSError, ValueError):
            continue
