"""Times each cycle of Python's garbage collector.

No Python code may run in a gc callback. The handler of a signal that came during the pause would run inside it, and the
interpreter drops what a callback raises: Ctrl-C would be lost. So ours are put together from built-in callables.
"""

import contextlib
import gc
import os
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from operator import itemgetter
from time import perf_counter
from typing import Any, NamedTuple

_MOST_CYCLES = 100_000
_installed: list[Callable[..., object]] = []


class Cycle(NamedTuple):
    start: float
    end: float
    generation: int
    collected: int


class GcProbe:
    def __init__(self) -> None:
        self.cycles: deque[tuple[float, float, int, int]] = deque(maxlen=_MOST_CYCLES)
        self._seconds_taken = 0.0
        self._callbacks = _callbacks(self.cycles.append)
        _installed.extend(self._callbacks)
        gc.callbacks.extend(self._callbacks)

    @property
    def seconds(self) -> float:
        return self._seconds_taken + sum(end - start for start, end, _, _ in self.cycles.copy())

    def take(self) -> list[Cycle]:
        cycles = []
        for _ in range(len(self.cycles)):
            cycles.append(cycle := Cycle(*self.cycles.popleft()))
            self._seconds_taken += cycle.end - cycle.start
        return cycles

    def close(self) -> None:
        _remove(self._callbacks)


def _callbacks(note: Callable[[tuple[float, float, int, int]], None]) -> list[Callable[..., object]]:
    """Each is called with the phase, "start" or "stop", and gc's info. The first keeps the info for the second."""
    latest: dict[str, Any] = {"began": perf_counter(), "stop": {"generation": 0, "collected": 0}}
    clock: Iterator[float] = iter(perf_counter, -1.0)
    began, info = map(latest.__getitem__, repeat("began")), map(latest.__getitem__, repeat("stop"))
    generation, collected = map(itemgetter("generation"), info), map(itemgetter("collected"), info)

    class Phases:
        """Reading an attribute advances its iterator by one."""

        start = property(partial(next, map(latest.__setitem__, repeat("began"), clock)))
        stop = property(partial(next, map(note, zip(began, clock, generation, collected, strict=False))))

    return [latest.__setitem__, partial(getattr, Phases())]


def _remove(callbacks: list[Callable[..., object]]) -> None:
    for callback in callbacks[::-1]:
        with contextlib.suppress(ValueError):
            _installed.remove(callback)
            gc.callbacks.remove(callback)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=partial(_remove, _installed))
