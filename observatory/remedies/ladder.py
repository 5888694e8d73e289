"""Which rungs are in force: up one at each out-of-memory error, and down one when there is reason to."""

from collections.abc import Sequence
from dataclasses import dataclass

from observatory.remedies.rung import Failure, Rung

_FIRST_PATIENCE = 8
_SMALLER = 0.7


@dataclass
class _Taken:
    rung: Rung
    room_needed: int  # between steps, before trying without it
    elements: int  # of the batch that failed


class Ladder:
    """A failed step down doubles the wait before the next, and needs more room than it had. So it cannot flap."""

    def __init__(self, rungs: Sequence[Rung], patience: int = _FIRST_PATIENCE) -> None:
        self.rungs = rungs
        self.obstacles: dict[str, str] = {}
        self.engaged: list[Rung] = []
        self._taken: list[_Taken] = []
        self._patience = patience
        self._calm = 0
        self._room_that_sufficed: int | None = None
        self._on_trial = False

    @property
    def height(self) -> int:
        return len(self._taken)

    def _hold(self, taken: list[_Taken]) -> None:
        self._taken, self.engaged = taken, list(dict.fromkeys(each.rung for each in taken))

    def climb(self, failure: Failure, room: int) -> Rung | None:
        """`room` is what was free between steps."""
        for rung in self.rungs:
            if failure.phase not in rung.helps_in:
                continue
            if obstacle := rung.obstacle(failure):
                self.obstacles[rung.switch] = obstacle
            else:
                self.take(rung, room, failure)
                return rung
        return None

    def take(self, rung: Rung, room: int, failure: Failure) -> None:
        if self._on_trial:
            self._patience *= 2
            self._room_that_sufficed, self._on_trial = None, False
        needed = room + max(failure.requested or 0, room // 10, 1)
        if self._room_that_sufficed is not None and not self._taken:
            needed = min(needed, self._room_that_sufficed)
        rung.engage()
        self._hold([*self._taken, _Taken(rung, needed, failure.elements)])
        self._calm = 0

    def release(self, rung: Rung) -> None:
        """Wherever it stands on the ladder."""
        rung.lift()
        self._hold([taken for taken in self._taken if taken.rung is not rung])

    def drop(self, rung: Rung) -> None:
        """For a rung that turned out not to work with this model."""
        self.release(rung)
        self.rungs = [other for other in self.rungs if other is not rung]

    def after_clean_step(self, room: int, elements: int) -> Rung | None:
        """Returns the rung that was lifted, if any."""
        if not self._taken:
            self._room_that_sufficed = min(room, self._room_that_sufficed or room)
            return None
        top = self._taken[-1]
        roomier = room - top.rung.resting_bytes() >= top.room_needed
        self._calm = self._calm + 1 if roomier or elements < _SMALLER * top.elements else 0
        if self._calm < self._patience:
            return None
        self._calm = 0
        self.step_down()
        self._on_trial = True
        return top.rung

    def step_down(self) -> None:
        self._taken[-1].rung.lift()
        self._hold(self._taken[:-1])
