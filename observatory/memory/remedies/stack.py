"""Which remedies are engaged: one more after each out-of-memory error, and one fewer when there is room again."""

from collections.abc import Sequence
from dataclasses import dataclass

from observatory.memory.failure import Failure
from observatory.memory.remedies.remedy import Remedy

_FIRST_PATIENCE = 8  # steps
_SMALLER = 0.7  # of the batch that failed; batches below that size may fit without the remedy


@dataclass
class _Entry:
    remedy: Remedy
    room_needed: int  # between steps, before trying without it
    elements: int  # of the batch that failed


class RemedyStack:
    """Engages the remedies in their order, and lifts the newest first.

    If lifting one leads to another error, the next try waits twice as long and needs more room. So it cannot flap.
    """

    def __init__(self, remedies: Sequence[Remedy], patience: int = _FIRST_PATIENCE) -> None:
        self.remedies = remedies
        self.obstacles: dict[str, str] = {}
        self.engaged: list[Remedy] = []
        self._entries: list[_Entry] = []
        self._patience = patience
        self._roomy_steps = 0
        self._found_idle: set[Remedy] = set()
        self._room_that_sufficed: int | None = None
        self._on_trial = False  # a remedy was lifted, and no error has followed yet

    @property
    def depth(self) -> int:
        return len(self._entries)

    def _set_entries(self, entries: list[_Entry]) -> None:
        self._entries, self.engaged = entries, list(dict.fromkeys(each.remedy for each in entries))

    def engage_next(self, failure: Failure, room: int) -> Remedy | None:
        """Engages the first remedy that may cure this failure. `room` is the bytes that were free between steps."""
        for remedy in self.remedies:
            if failure.phase not in remedy.helps_in:
                continue
            if obstacle := remedy.obstacle(failure):
                self.obstacles[remedy.switch] = obstacle
            else:
                self.engage(remedy, room, failure)
                return remedy
        return None

    def engage(self, remedy: Remedy, room: int, failure: Failure) -> None:
        if self._on_trial:
            self._patience *= 2
            self._room_that_sufficed, self._on_trial = None, False
        needed = room + max(failure.requested or 0, room // 10, 1)
        if self._room_that_sufficed is not None and not self._entries:
            needed = min(needed, self._room_that_sufficed)
        remedy.engage()
        self._set_entries([*self._entries, _Entry(remedy, needed, failure.elements)])
        self._roomy_steps = 0

    def release(self, remedy: Remedy) -> None:
        """Lifts this remedy, whether or not it is the newest."""
        for entry in self._entries:
            if entry.remedy is remedy:
                remedy.lift()
        self._set_entries([entry for entry in self._entries if entry.remedy is not remedy])

    def drop(self, remedy: Remedy) -> None:
        """For a remedy that turned out not to work with this model."""
        self.release(remedy)
        self.remedies = [other for other in self.remedies if other is not remedy]

    def forget_room(self) -> None:
        """After a step that fitted only by other means, so that its room is not taken to suffice."""
        self._room_that_sufficed = None

    def release_idle(self) -> Remedy | None:
        """Lifts one that has saved nothing in a whole step. If an error brings it back, it did, and it stays."""
        idle = (
            each for each in self.engaged if each.exact and each.helps_in == Remedy.helps_in and not each.saved_bytes
        )
        if remedy := next((each for each in idle if each not in self._found_idle), None):
            self._found_idle.add(remedy)
            self.release(remedy)
        return remedy

    def after_clean_step(self, room: int, elements: int) -> Remedy | None:
        """Returns the remedy that was lifted, if any."""
        if not self._entries:
            self._room_that_sufficed = min(room, self._room_that_sufficed or room)
            return None
        top = self._entries[-1]
        roomier = room - top.remedy.resting_bytes() >= top.room_needed
        self._roomy_steps = self._roomy_steps + 1 if roomier or elements < _SMALLER * top.elements else 0
        if self._roomy_steps < self._patience:
            return None
        self._roomy_steps = 0
        self.lift_newest()
        self._on_trial = True
        return top.remedy

    def lift_newest(self) -> None:
        self._entries[-1].remedy.lift()
        self._set_entries(self._entries[:-1])
