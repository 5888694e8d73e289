"""Sums the transfers that are too frequent to be events of their own."""

import contextlib

from observatory.core.events import Traffic

_tallies: list["Tally"] = []


class Tally:
    """The newest open one gets all transfers, on any thread, since backward passes have threads of their own."""

    def __init__(self) -> None:
        self.sums: dict[tuple[str, str], tuple[int, int, float]] = {}

    def open(self) -> None:
        _tallies.append(self)

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            _tallies.remove(self)

    def take(self) -> list[Traffic]:
        sums, self.sums = self.sums, {}
        return [Traffic(via, direction, *amounts) for (via, direction), amounts in sums.items()]


def note(via: str, direction: str, moved: int, seconds: float) -> None:
    for tally in _tallies[-1:] if moved else ():
        count, total, time = tally.sums.get((via, direction), (0, 0, 0.0))
        tally.sums[via, direction] = count + 1, total + moved, time + seconds
