"""What earlier runs have learnt of a destination, since a script may call predict() a thousand times."""

import math
import os
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field

_SILENCE = 60.0
_MOST_CLOSING = 8
_ALWAYS, _AT_FIRST, _SHARE = 0.05, 2.0, 0.01  # seconds, seconds, and a share of the time


@dataclass
class Destination:
    """One exporter, at one address."""

    _silent_until: float = 0.0
    _closing: list[threading.Event] = field(default_factory=list)

    @property
    def is_silent(self) -> bool:
        return time.monotonic() < self._silent_until

    @property
    def is_behind(self) -> bool:
        """Each close that is under way holds threads and a connection."""
        return sum(not closed.is_set() for closed in self._closing) >= _MOST_CLOSING

    def note_close(self, closed: threading.Event) -> None:
        self._closing = [*(each for each in self._closing if not each.is_set()), closed]

    def note_answer(self, came: bool) -> None:
        if came:
            self._silent_until = 0.0
        elif not self.is_silent:
            self._silent_until = time.monotonic() + _SILENCE


class WaitBudget:
    """How long a script may wait for its exporters. Waiting uses it up, and it grows back with time."""

    def __init__(self) -> None:
        self._whole_at = -math.inf

    @property
    def seconds(self) -> float:
        return _ALWAYS + max(_AT_FIRST - _SHARE * max(self._whole_at - time.monotonic(), 0), 0)

    def spend(self, seconds: float) -> None:
        self._whole_at = max(self._whole_at, time.monotonic()) + max(seconds - _ALWAYS, 0) / _SHARE


destinations: dict[tuple[str, object], Destination] = defaultdict(Destination)
wait_budgets: dict[object, WaitBudget] = defaultdict(WaitBudget)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=destinations.clear)  # no close goes on there
