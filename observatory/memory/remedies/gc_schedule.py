"""Makes full garbage collections cheap, by freezing what lives. No collection is put off, so no garbage piles up."""

import gc
import os
import threading
from typing import Any

from observatory.core.patching import Call, Patches

_IMMORTAL = 1000  # Python 3.12 starts with some hundred frozen objects

_lock = threading.RLock()
_patches = Patches()
_is_frozen = False
_witness: list[object] | None = None  # made after our freeze, so it is frozen only if the script freezes too


def is_frozen() -> bool:
    """Whether `freeze` is in force. A freeze of the script's own does not count."""
    return _is_frozen


def freeze() -> bool:
    """Returns False, and does nothing, if the script has frozen objects itself: `thaw` would undo that too."""
    global _is_frozen, _witness
    with _lock:
        if gc.get_freeze_count() >= _IMMORTAL:
            return False
        gc.collect()  # or the garbage would be frozen too
        _is_frozen, _witness = True, None  # before the freeze, so that it is undone after a Ctrl-C
        _patches.hook(gc, "collect", _collect)
        gc.freeze()
        _witness = []
        return True


def thaw() -> None:
    """Undoes `freeze`, unless the script has called `gc.freeze()` since."""
    global _is_frozen
    with _lock:
        if _is_frozen and (_witness is None or any(each is _witness for each in gc.get_objects())):
            gc.unfreeze()
        _patches.undo()
        _is_frozen = False


def _collect(call: Call, /, generation: int = 2) -> Any:
    """Whoever asks for a full collection means to free all garbage, and a frozen object stays even when it is dead."""
    if generation == 2:
        thaw()
    return call(generation)


def _leave_forked_child() -> None:
    """A DataLoader worker's frozen objects stay frozen, which keeps their pages shared."""
    global _lock, _is_frozen
    _lock, _is_frozen = threading.RLock(), False
    _patches.undo()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child)
