"""Folds the record of a run, and those of the runs that it resumed, into a summary."""

import os
from collections.abc import Iterator
from pathlib import Path

from observatory.core.events import Interval
from observatory.core.parsing import unquoted
from observatory.detectors.summary import Summary
from observatory.detectors.totals import RankTotals
from observatory.report.attempt import Attempt, Neighbours, neighbours_of, reading, resumed_by
from observatory.report.curves import Curves, curves_of
from observatory.report.job import joined
from observatory.report.rank_file import RankFile
from observatory.report.search import find_run


class Record:
    """The run that a path is, or the newest one under it. Each summary reads only what is new since the last.

    A job that was resumed has several `attempts`, the oldest first. `folder`, `ranks` and `files()` are the last one's.
    `curves()` and `intervals()` cover them all, and so do the summary's `attempts` and `job`.
    """

    def __init__(self, path: Path, neighbours: Neighbours | None = None) -> None:
        """`neighbours` are the runs beside it, from a caller that has read their headers."""
        with reading(path := as_typed(path)):
            self._last = Attempt(find_run(path))
        self.folder = self._last.folder
        self._neighbours = neighbours_of(self.folder) if neighbours is None else neighbours
        self._earlier: list[Attempt] | None = None

    @property
    def ranks(self) -> list[RankTotals]:
        return self._last.ranks

    @property
    def attempts(self) -> list[Attempt]:
        if not self.ranks:
            self._catch_up()
        return [*(self._earlier or ()), self._last]

    def files(self) -> list[RankFile]:
        """Each rank's file afresh, to read its events one by one."""
        return self._last.files()

    def summary(self) -> Summary:
        self._catch_up()
        *earlier, last = self.attempts
        summaries = [*(attempt.summary() for attempt in earlier), last.summary(earlier)]
        return summaries[-1] | joined(summaries, [attempt.ranks[0] for attempt in self.attempts])

    def intervals(self) -> Iterator[tuple[int, Interval]]:
        """Each with its attempt, from 1. Of a step that was redone, only the later one."""
        for number, attempt in enumerate(self.attempts, 1):
            yield from ((number, interval) for interval in attempt.intervals())

    def curves(self, most: int = 2000) -> Curves:
        """The job's numbers by step, as `curves[group][name] == [(step, value), ...]`, with `most` points at most.

        The groups are `step` (loss, learning_rate, grad_norm, mfu, seconds, samples_per_second, tokens_per_second),
        `phases`, `memory` (allocated, peak), `losses`, `evaluation`, `logged` and `spans`. What was not measured is
        absent, and a value can be NaN. It reads the files again, in bounded memory.
        """
        return curves_of((interval for _, interval in self.intervals()), most)

    def _catch_up(self) -> None:
        run = self._last.catch_up()
        if self._earlier is None and run.first_step:
            self._earlier = resumed_by(run, self._neighbours)


def as_typed(path: Path) -> Path:
    """With the quotes, spaces or `~` that a shell has left in it."""
    return path if os.path.exists(path) else Path(os.path.expanduser(unquoted(str(path)).strip()))
