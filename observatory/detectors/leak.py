"""Tells steady growth from warm-up and from the ups and downs of batches that vary in length."""

import itertools
import statistics
import sys
from collections import deque
from typing import NamedTuple

_WARM_UP = 4
_BLOCKS = 6
_LENGTHS = (4, 16, 64, 256, 1024, 4096)
_UNREAD = sys.maxsize


class Leak(NamedTuple):
    bytes_per_step: float
    grown: int
    steps: int


class _Blocks:
    def __init__(self, length: int) -> None:
        self.length = length
        self.floors: deque[int] = deque(maxlen=_BLOCKS)
        self.lowest = _UNREAD  # in the block under way


class LeakDetector:
    """Looks at the lowest reading of each block of steps. A leak lifts that floor in every block, by like amounts.

    Blocks come in several lengths, so a slow leak is seen as surely as a fast one, in bounded memory.
    """

    def __init__(self, least_growth: int) -> None:
        self._least_growth = least_growth
        self.reset()

    def reset(self) -> None:
        self._count, self._last = -_WARM_UP, 0
        self._blocks = [_Blocks(length) for length in _LENGTHS]

    def add(self, used: int, steps: int = 1) -> Leak | None:
        """`steps` have passed since the last reading. Those between lie on a line, and make no block alone."""
        last, self._last = self._last or used, used
        start, now = self._count, self._count + steps
        self._count = now
        if now <= 0:
            return None

        def at(count: int) -> int:
            return last + (used - last) * (count - start) // steps

        first, leak = max(start, 0) + 1, None
        lowest = min(at(first), used)  # a line is lowest at one of its ends
        for blocks in self._blocks:
            if (end := now - now % blocks.length) < first:
                blocks.lowest = min(blocks.lowest, lowest)
                continue
            if blocks.length < steps:
                blocks.floors.clear()
            else:
                blocks.floors.append(min(blocks.lowest, at(first), at(end)))
                leak = leak or self._judge(blocks.floors, blocks.length)
            blocks.lowest = min(at(end + 1), used) if end < now else _UNREAD
        return leak

    def _judge(self, floors: deque[int], length: int) -> Leak | None:
        if len(floors) < _BLOCKS or floors[-1] - floors[0] < self._least_growth:
            return None
        rises = [after - before for before, after in itertools.pairwise(floors)]
        usual = statistics.median(rises)
        # Warm-up flattens out, and a rare long batch is one jump.
        if not all(0.6 * usual <= rise <= 1.5 * usual for rise in rises) or rises[-1] < 0.7 * rises[0]:
            return None
        steps = length * (_BLOCKS - 1)
        return Leak((floors[-1] - floors[0]) / steps, floors[-1] - floors[0], steps)
