"""Pressure: what is in use now, plus what a step needs on top, nears the capacity."""

import itertools
from collections import deque

_LONGEST_WAIT = 256
_NOTABLE = 0.01  # of the capacity


class Demand:
    """What the next steps will need of one memory.

    The allocator's peak is shared with the user and never reset, so it tells of a step only when that step raised it.
    For the others, use is sampled after the forward pass, and what the peak once exceeded that by is added.
    """

    def __init__(self) -> None:
        self.transient = 0
        self._sampled = self._unsampled = 0
        self._peak_before: int | None = None
        self._recent: deque[int] = deque(maxlen=4)

    def begin_step(self, used: int, peak: int | None) -> None:
        self._sampled, self._peak_before = 0, peak
        self._recent.append(used)

    def sample(self, used: int) -> None:
        self._sampled = max(self._sampled, used)

    def end_step(self, used: int, peak: int | None, had_oom: bool) -> None:
        sampled = max(self._sampled - used, 0)
        if had_oom:  # the peak is that of the attempt that failed
            self._unsampled = 0
        elif peak is not None and self._peak_before is not None and peak > self._peak_before:
            self._unsampled = max(peak - used - sampled, 0)
        self.transient = 0 if had_oom else sampled + self._unsampled

    @property
    def growth(self) -> int:
        """Bytes a step, if use rose in each of the last three."""
        return max(min(b - a for a, b in itertools.pairwise(self._recent)), 0) if len(self._recent) == 4 else 0

    def need(self, used: int, steps_ahead: int = 3) -> int:
        return used + self.transient + steps_ahead * self.growth


class Backoff:
    """After reclaiming freed nothing, waits four times as long each time, unless use has grown meanwhile."""

    def __init__(self) -> None:
        self._wait = self._due = self._used = 0

    def is_due(self, step: int, used: int, capacity: int) -> bool:
        return step >= self._due or used - self._used > 2 * _NOTABLE * capacity

    def note(self, step: int, used: int, capacity: int, relief: int) -> None:
        self._wait = 0 if relief >= _NOTABLE * capacity else min(max(4 * self._wait, 4), _LONGEST_WAIT)
        self._due, self._used = step + self._wait, used
