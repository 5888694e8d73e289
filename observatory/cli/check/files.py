"""Keeps a checked script from changing the files that were there, and notes those that it leaves of its training."""

import builtins
import functools
import hashlib
import io
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from observatory.cli.check.outcome import Order
from observatory.core.patching import Call, Patches

JOURNAL = "created"
_MOST_COPIED = 1 << 28  # bytes
# Only the libraries' own: a script may keep its checkpoints in ~/.cache, or beside the Hub's cache in HF_HOME.
_CACHES = re.compile(r"/(__pycache__|\.triton|\.nv|torchinductor_[^/]*|\.cache/(huggingface|torch|torch_extensions))/")
_CACHES_IN = {
    "HF_HOME": ("hub", "datasets", "modules", "xet", "metrics", "evaluate"),
    "XDG_CACHE_HOME": ("huggingface", "torch", "torch_extensions"),
    **dict.fromkeys(("HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), ("",)),
}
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
        writes = "w" in mode or "a" in mode or ("r" in mode and "+" in mode)
        if (writes or self._shadows) and (path := self._watched(file)):
            if path in self._shadows:
                file = self._shadows[path]
            elif writes and self._was_there(path):
                is_small = os.path.getsize(path) <= _MOST_COPIED
                if "w" not in mode and is_small:
                    with call(path, "rb") as old, call(self._shadow(path), "wb") as new:
                        shutil.copyfileobj(old, new)
                if "r" not in mode or is_small:  # numpy maps a dataset with "r+", also just to read it
                    file = self._shadow(path)
        return call(file, mode, *args, **kwargs)

    def _shadow(self, path: str) -> str:
        return self._shadows.setdefault(path, self._own_file("shadow", path))

    def _own_file(self, kind: str, path: str) -> str:
        return os.path.join(self._order.folder, f"{kind}-{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}")

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        if event == "open":
            self._before_opening(args[0], args[2])
        elif event not in ("os.remove", "os.mkdir") or args[-1] in (None, -1):  # else in a tree that we have heard of
            for place, path in enumerate(map(self._watched, args[: 2 if event == "os.rename" else 1])):
                if path and event != "os.mkdir":
                    self._stop_before_losing(path, _files_under(path))
                if path and (event == "os.mkdir" or place == 1):
                    self._note(path, is_kept=not self.has_trained)

    def _before_opening(self, file: Any, flags: int) -> None:
        """`file` may be a folder, for a temporary file in it."""
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_CREAT) and (path := self._watched(file)):
            if flags & (os.O_WRONLY | os.O_TRUNC) and not flags & os.O_EXCL:
                self._stop_before_losing(path, [path])
            self._note(path, is_kept=not self.has_trained)

    def _stop_before_losing(self, path: str, files: Iterable[str]) -> None:
        if any(map(self._was_there, files)):
            self._stop(f"it was about to delete or replace {path}")

    def _watched(self, file: Any) -> str | None:
        """Its absolute path, unless it is a descriptor, a lock or a part of a cache."""
        if not isinstance(file, str | bytes | os.PathLike):
            return None
        path = os.path.abspath(os.fsdecode(file))
        caches = [
            os.path.join(os.environ[name], part)
            for name in _CACHES_IN
            if os.environ.get(name)
            for part in _CACHES_IN[name]
        ]
        if any(path.startswith(os.path.abspath(each) + os.sep) for each in (self._order.folder, *caches)):
            return None
        is_stream = path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm/")
        return None if is_stream or path.endswith(".lock") or _CACHES.search(path.replace(os.sep, "/")) else path

    def _was_there(self, path: str) -> bool:
        """Unless the script was seen to make it, or its folder. Times prove nothing: a job beside it may be writing."""
        places = map(str, (real := Path(os.path.realpath(path)), *real.parents))
        return os.path.isfile(path) and not any(os.path.exists(self._own_file("made", each)) for each in places)

    def _note(self, path: str, is_kept: bool = False) -> None:
        if os.path.lexists(path):
            return
        Path(self._own_file("made", os.path.realpath(path))).touch()  # for each process of the script
        if not is_kept:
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
