"""Takes garbage collection out of the interpreter's hands, and gives it back."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator
from time import perf_counter

# Collection is not disabled, only made rare, so that a step which makes garbage without end is still collected.
_SAFETY_THRESHOLD = 500_000
_IMMORTAL = 1000  # Python 3.12 starts with some hundred frozen objects
_THAWING_SHARE = 0.01  # of the time

_lock = threading.RLock()
_holders: set[object] = set()
_theirs = _ours = gc.get_threshold()
_frozen = False
_witness: list[object] = []  # younger than our freeze, so only another's freezes it
_settled = 0  # full collections that were ours, or that a thaw has followed
_next_thaw = 0.0


def take_over(holder: object) -> None:
    """Freezes what lives now, so that later collections pass over it. Several runs may hold this at once."""
    global _theirs, _ours, _frozen, _settled, _next_thaw
    with _lock:
        if _holders:
            _holders.add(holder)
            return
        _theirs = gc.get_threshold()
        _ours = (max(_SAFETY_THRESHOLD, _theirs[0]), *_theirs[1:])
        _frozen = gc.get_freeze_count() < _IMMORTAL  # unfreezing would undo the user's own freeze too
        _holders.add(holder)  # before any change, so that one is given back after a Ctrl-C in the collection
        gc.set_threshold(*_ours)
        if _frozen:
            gc.collect()
            _freeze()
        _settled, _next_thaw = _full_collections(), 0.0


def give_back(holder: object) -> None:
    with _lock:
        if _holders == {holder}:
            _replace_thresholds(_ours, _theirs)
            _unfreeze()
        _holders.discard(holder)


def is_wanted() -> bool:
    """Not while the user has turned collection off."""
    return gc.isenabled() and gc.get_threshold()[0] > 0


def collect_unfrozen() -> int:
    global _settled
    _settled += 1
    return gc.collect()


def complete_other_collections() -> None:
    """Whoever else collected in full may have meant to free what is frozen. Doing so is slow, so it is rationed."""
    global _next_thaw
    if _frozen and (start := perf_counter()) >= _next_thaw and _full_collections() > _settled:
        with thawed():
            gc.collect()
        _next_thaw = start + (perf_counter() - start) / _THAWING_SHARE


@contextlib.contextmanager
def thawed() -> Iterator[None]:
    """For a collection that must reach all garbage: a frozen object stays even when it is dead."""
    global _settled
    with _lock:
        frozen = bool(_holders) and _unfreeze()
        yield
        if frozen:
            _freeze()
            _settled = _full_collections()


@contextlib.contextmanager
def automatic() -> Iterator[None]:
    """For a stretch without step boundaries, such as an evaluation."""
    replaced = bool(_holders) and _replace_thresholds(_ours, _theirs)
    try:
        yield
    finally:
        if replaced and _holders:
            _replace_thresholds(_theirs, _ours)


def _freeze() -> None:
    global _witness
    gc.freeze()
    _witness = []


def _unfreeze() -> bool:
    """Unless the user has frozen too, before us or since."""
    global _frozen
    _frozen = _frozen and (gc.get_freeze_count() < _IMMORTAL or any(each is _witness for each in gc.get_objects()))
    if _frozen:
        gc.unfreeze()
    return _frozen


def _replace_thresholds(old: tuple[int, int, int], new: tuple[int, int, int]) -> bool:
    """Unless the user has set others since."""
    if untouched := gc.get_threshold() == old:
        gc.set_threshold(*new)
    return untouched


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


def _leave_forked_child() -> None:
    """A DataLoader worker has no step boundaries. Its frozen objects stay frozen, which keeps their pages shared."""
    global _lock
    _lock = threading.RLock()
    if _holders:
        _holders.clear()
        _replace_thresholds(_ours, _theirs)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child)
