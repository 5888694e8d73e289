"""How the ranks agree on where to save after a signal, which may reach only one of them, with no collective.

All ranks pass the same points, such as the ends of steps. One that has a signal posts it in torch.distributed's store.
A thread of each rank sees that, and proposes the first point that its rank has not passed. The latest proposal wins.
A rank waits at its own proposal until all are in, which cannot hang: a rank that is in a collective still proposes.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from observatory.compat.torch import default_store
from observatory.distributed import ranks

_LONGEST_WAIT, _LONGEST_SAVE = 60.0, 1800.0
_LEAST_PAUSE, _POLLS_A_SECOND = 0.2, 2000  # of all ranks together
_NOWHERE = 0


class Due(NamedTuple):
    signal: int
    can_save: bool  # False if a rank has ended, or does not answer


class SavePoint:
    """That of a process without other ranks."""

    def __init__(self, heard: Callable[[], int | None]) -> None:
        self._heard = heard

    def reach(self, is_last: bool) -> Due | None:
        """Called at each point."""
        return Due(number, True) if (number := self._heard()) else None

    def wait_until_all_have_saved(self) -> None:
        """A launcher kills the others as soon as one rank has ended."""

    def close(self) -> None:
        """This rank reaches no further point."""


class _Shared(SavePoint):
    def __init__(self, heard: Callable[[], int | None], key: str) -> None:
        super().__init__(heard)
        self._key, self._world = f"observatory/{key}/", dist.get_world_size()
        self._passed, self._lock, self._closed = 0, threading.Lock(), threading.Event()
        self._proposal: int | None = None
        self._thread = threading.Thread(target=self._poll, name="observatory-store", daemon=True)
        self._thread.start()

    def reach(self, is_last: bool) -> Due | None:
        try:
            if self._heard() or (is_last and self._is_wanted_at_the_last()):
                self._propose()
            with self._lock:
                if self._proposal is None:
                    self._passed += 1
                    return None
            self._wait(lambda: self._has("point"), _LONGEST_WAIT)
            point, number = self._first("point", _NOWHERE), self._first("signal", 0)
        except (RuntimeError, ValueError):  # the store has gone, with its rank or with the process group
            return Due(heard, False) if (heard := self._heard()) else None
        self._passed += 1
        return Due(number, point != _NOWHERE) if point <= self._passed else None

    def wait_until_all_have_saved(self) -> None:
        with contextlib.suppress(RuntimeError, ValueError):
            self._add("saved", 1)
            self._wait(lambda: self._add("saved", 0) == self._world, _LONGEST_SAVE)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(1)
        ranks.briefly(self._leave)

    def _leave(self) -> None:
        with contextlib.suppress(ValueError):
            self._add("left", 1)

    def _poll(self) -> None:
        with contextlib.suppress(RuntimeError, ValueError):
            while self._proposal is None and not self._closed.wait(max(_LEAST_PAUSE, self._world / _POLLS_A_SECOND)):
                if self._heard() or self._has("signal"):
                    self._propose()

    def _is_wanted_at_the_last(self) -> bool:
        """No later point could be agreed on, so here each rank waits to hear from all."""
        self._add(name := f"last/{self._passed}", 1)
        self._wait(lambda: self._add(name, 0) == self._world or self._has("signal"), _LONGEST_WAIT)
        return self._has("signal")

    def _propose(self) -> None:
        with self._lock:
            if self._proposal is not None:
                return
            self._proposal = own = self._passed + 1
        if number := self._heard():
            self._first("signal", number)
        latest = self._first("latest", own)
        while latest < own:
            latest = int(_store().compare_set(f"{self._key}latest", str(latest), str(own)))
        if self._add("proposed", 1) == self._world:
            self._first("point", self._first("latest", own))

    def _wait(self, is_done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not (is_done() or self._has("left") or time.monotonic() > deadline):
            time.sleep(max(0.01, self._world / _POLLS_A_SECOND))

    def _has(self, name: str) -> bool:
        return bool(_store().check([self._key + name]))

    def _add(self, name: str, amount: int) -> int:
        return int(_store().add(self._key + name, amount))

    def _first(self, name: str, value: int) -> int:
        """The first value that any rank has given."""
        return int(_store().compare_set(self._key + name, "", str(int(value))))


def _store() -> Any:
    return default_store()  # not kept, or it would outlive its process group


def save_point(heard: Callable[[], int | None], key: str, is_alone: bool) -> SavePoint:
    return SavePoint(heard) if is_alone or not dist.is_initialized() else _Shared(heard, key)
