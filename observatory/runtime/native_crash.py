"""Has `faulthandler` leave the signal and the stack of a crash in native code beside the record."""

import contextlib
import faulthandler
import os
import signal
import sys
import weakref
from pathlib import Path

from observatory.core.patching import Patches
from observatory.runtime.fatal_signals import File, action_of

_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL")
_enabled: tuple[weakref.ref[File], list[int | None]] | None = None  # with the handlers' addresses


def note_in(path: Path, patches: Patches) -> None:
    """Not where the script, or native code such as a JVM, handles one of those signals."""
    global _enabled
    patches.on_undo(lambda: _remove(path))  # also if only `fatal_signals` has opened it
    if sys.platform == "win32" or faulthandler.is_enabled() or any(_handlers()) or not (file := File.opened(path)):
        return
    faulthandler.enable(file, all_threads=False)
    _enabled = weakref.ref(file), _handlers()
    patches.on_undo(_disable)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _handlers() -> list[int | None]:
    return [action_of(signal.Signals[name])[0] for name in _SIGNALS]


def _disable() -> None:
    """Unless the script has enabled it since, or a handler stands in front of ours that this would remove."""
    global _enabled
    enabled, _enabled = _enabled, None
    if enabled and enabled[0]() is not None and enabled[1] == _handlers():
        faulthandler.disable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disable)
