"""What the remedies in force cost in time."""

import statistics
from collections import deque
from typing import NamedTuple

from observatory.memory.remedies.remedy import Remedy

_SAMPLE = 3


class Cost(NamedTuple):
    step_seconds: float
    slowdown: float
    estimated: bool  # no step has run without a remedy, so their own time is taken off instead
    seconds: dict[Remedy, float]


class Costs:
    def __init__(self) -> None:
        self._plain: deque[float] = deque(maxlen=9)
        self._recent: deque[tuple[float, dict[Remedy, float]]] = deque(maxlen=_SAMPLE)
        self._spent: dict[Remedy, float] = {}
        self._depth = 0
        self.unreported = False

    def begin_step(self, remedies: list[Remedy], depth: int) -> None:
        """`depth` changes with the level of a remedy."""
        if remedies != list(self._spent) or depth != self._depth:
            self._recent.clear()
            self._depth, self.unreported = depth, True
        self._spent = {remedy: remedy.seconds for remedy in remedies}

    def clean_step(self, seconds: float) -> None:
        if self._spent:
            self._recent.append((seconds, {remedy: remedy.seconds - before for remedy, before in self._spent.items()}))
        else:
            self._plain.append(seconds)

    def current(self, at_end: bool = False) -> Cost | None:
        if len(self._recent) < (1 if at_end else _SAMPLE) or not self._spent:
            return None
        seconds, own = sorted(self._recent, key=lambda step: step[0])[len(self._recent) // 2]
        # The first step also pays for warming up.
        plain = statistics.median_low(self._plain) if self._plain else seconds - sum(own.values())
        return Cost(seconds, seconds / max(plain, 1e-9), not self._plain, own)
