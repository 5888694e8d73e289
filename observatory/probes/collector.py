"""Times each cycle of Python's garbage collector."""

import contextlib
import gc
import os
from collections import deque
from time import perf_counter
from typing import NamedTuple

_MOST_CYCLES = 100_000


class Cycle(NamedTuple):
    start: float
    end: float
    generation: int
    collected: int


class GcProbe:
    def __init__(self) -> None:
        self.seconds = 0.0
        self.cycles: deque[tuple[float, float, int, int]] = deque(maxlen=_MOST_CYCLES)
        self._start: float | None = None
        gc.callbacks.append(self)

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        # This runs on any thread, at any allocation, so it may take no lock.
        if phase == "start":
            self._start = perf_counter()
        elif self._start is not None:
            end = perf_counter()
            self.seconds += end - self._start
            self.cycles.append((self._start, end, info["generation"], info["collected"]))

    def take(self) -> list[Cycle]:
        return [Cycle(*self.cycles.popleft()) for _ in range(len(self.cycles))]

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self)


def _leave_forked_child() -> None:
    gc.callbacks[:] = [callback for callback in gc.callbacks if not isinstance(callback, GcProbe)]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child)
