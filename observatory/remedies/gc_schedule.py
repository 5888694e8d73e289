"""Takes garbage collection out of the interpreter's hands, and gives it back."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

# Collection is not disabled, only made rare, so that a step which makes garbage without end is still collected.
_SAFETY_THRESHOLD = 500_000
_IMMORTAL = 1000  # Python 3.12 starts with some hundred frozen objects

_lock = threading.RLock()
_holders: set[object] = set()
_thresholds = gc.get_threshold()
_frozen = False


def take_over(holder: object) -> None:
    """Freezes what lives now, so that later collections pass over it. Several runs may hold this at once."""
    global _thresholds, _frozen
    with _lock:
        if not _holders:
            _thresholds = gc.get_threshold()
            gc.set_threshold(max(_SAFETY_THRESHOLD, _thresholds[0]), *_thresholds[1:])
            _frozen = gc.get_freeze_count() < _IMMORTAL  # unfreezing would undo the user's own freeze too
            if _frozen:
                gc.collect()
                gc.freeze()
        _holders.add(holder)


def give_back(holder: object) -> None:
    with _lock:
        if holder in _holders:
            _holders.remove(holder)
            if not _holders:
                gc.set_threshold(*_thresholds)
                if _frozen:
                    gc.unfreeze()


@contextlib.contextmanager
def thawed() -> Iterator[None]:
    """For a collection that must reach all garbage: a frozen object stays even when it is dead."""
    with _lock:
        frozen = bool(_holders) and _frozen
        if frozen:
            gc.unfreeze()
        yield
        if frozen:
            gc.freeze()


@contextlib.contextmanager
def automatic() -> Iterator[None]:
    """For a stretch without step boundaries, such as an evaluation."""
    if not _holders:
        yield
        return
    ours = gc.get_threshold()
    gc.set_threshold(*_thresholds)
    try:
        yield
    finally:
        if _holders:
            gc.set_threshold(*ours)


def _leave_forked_child() -> None:
    """A DataLoader worker has no step boundaries. Its frozen objects stay frozen, which keeps their pages shared."""
    global _lock
    _lock = threading.RLock()
    if _holders:
        _holders.clear()
        gc.set_threshold(*_thresholds)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child)
