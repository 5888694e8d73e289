"""Which remedies are in force: up one at each out-of-memory error, and down one when there is reason to."""

from collections.abc import Sequence
from dataclasses import dataclass

from observatory.memory.failure import Failure
from observatory.memory.remedies.remedy import Remedy

_FIRST_PATIENCE = 8
_SMALLER = 0.7


@dataclass
class _Taken:
    remedy: Remedy
    room_needed: int  # between steps, before trying without it
    elements: int  # of the batch that failed


class RemedyStack:
    """A failed step down doubles the wait before the next, and needs more room than it had. So it cannot flap."""

    def __init__(self, remedies: Sequence[Remedy], patience: int = _FIRST_PATIENCE) -> None:
        self.remedies = remedies
        self.obstacles: dict[str, str] = {}
        self.engaged: list[Remedy] = []
        self._taken: list[_Taken] = []
        self._patience = patience
        self._calm = 0
        self._room_that_sufficed: int | None = None
        self._on_trial = False

    @property
    def height(self) -> int:
        return len(self._taken)

    def _hold(self, taken: list[_Taken]) -> None:
        self._taken, self.engaged = taken, list(dict.fromkeys(each.remedy for each in taken))

    def climb(self, failure: Failure, room: int) -> Remedy | None:
        """`room` is what was free between steps."""
        for remedy in self.remedies:
            if failure.phase not in remedy.helps_in:
                continue
            if obstacle := remedy.obstacle(failure):
                self.obstacles[remedy.switch] = obstacle
            else:
                self.take(remedy, room, failure)
                return remedy
        return None

    def take(self, remedy: Remedy, room: int, failure: Failure) -> None:
        if self._on_trial:
            self._patience *= 2
            self._room_that_sufficed, self._on_trial = None, False
        needed = room + max(failure.requested or 0, room // 10, 1)
        if self._room_that_sufficed is not None and not self._taken:
            needed = min(needed, self._room_that_sufficed)
        remedy.engage()
        self._hold([*self._taken, _Taken(remedy, needed, failure.elements)])
        self._calm = 0

    def release(self, remedy: Remedy) -> None:
        """Wherever it stands on the ladder."""
        remedy.lift()
        self._hold([taken for taken in self._taken if taken.remedy is not remedy])

    def drop(self, remedy: Remedy) -> None:
        """For a remedy that turned out not to work with this model."""
        self.release(remedy)
        self.remedies = [other for other in self.remedies if other is not remedy]

    def after_clean_step(self, room: int, elements: int) -> Remedy | None:
        """Returns the remedy that was lifted, if any."""
        if not self._taken:
            self._room_that_sufficed = min(room, self._room_that_sufficed or room)
            return None
        top = self._taken[-1]
        roomier = room - top.remedy.resting_bytes() >= top.room_needed
        self._calm = self._calm + 1 if roomier or elements < _SMALLER * top.elements else 0
        if self._calm < self._patience:
            return None
        self._calm = 0
        self.step_down()
        self._on_trial = True
        return top.remedy

    def step_down(self) -> None:
        self._taken[-1].remedy.lift()
        self._hold(self._taken[:-1])
