"""Folds the record of a run, and those of the runs that it resumed, into a summary."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from observatory.core.errors import RecordError
from observatory.core.parsing import unquoted
from observatory.detectors.summary import Summary, summarize
from observatory.detectors.totals import RankTotals
from observatory.report.rank_file import RankFile
from observatory.report.search import find_run, head_of, rank_files, runs_under


class Record:
    """The run that a path is, or the newest one under it. Each summary reads only what is new since the last."""

    def __init__(self, path: Path) -> None:
        self._files: dict[Path, RankFile | None] = {}
        self._earlier: list[RankTotals] | None = None
        self.ranks: list[RankTotals] = []
        if not os.path.exists(path):
            path = Path(os.path.expanduser(unquoted(str(path)).strip()))
        with reading(path):
            self._first = find_run(path)
        self.folder = self._first.parent

    def files(self) -> list[RankFile]:
        """Each rank's file afresh, to read its events one by one."""
        with reading(self.folder):
            return _one_for_each_rank(map(RankFile.open, self._paths()))

    def summary(self) -> Summary:
        with reading(self.folder):
            for file in self._paths():
                self._files[file] = self._files.get(file) or RankFile.open(file)
            if not (files := _one_for_each_rank(self._files.values())):
                raise RecordError(
                    f"The files in {self.folder} do not begin as Observatory records do. A crash may have left them "
                    "empty or all zeros, or a copy may have changed their encoding from UTF-8."
                )
            self.ranks = [file.catch_up() for file in files]
            if self._earlier is None and self.ranks[0].plan:
                self._earlier = _resumed_runs(self.folder, self.ranks[0])
        damaged = sum(file.damaged if file else 1 for file in self._files.values())
        return summarize(self.ranks, self._earlier or (), damaged) | {"path": str(self.folder)}

    def _paths(self) -> list[Path]:
        return list(dict.fromkeys([self._first, *rank_files(self.folder)]))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RecordError(f"Cannot read {error.filename or path}: {error.strerror}.") from None


def _one_for_each_rank(opened: Iterable[RankFile | None]) -> list[RankFile]:
    """The first file tells the run. Stray copies, and files of other runs, do not count."""
    files = list(filter(None, opened))
    by_rank = {file.info.rank: file for file in reversed(files) if file.info.id == files[0].info.id}
    return [by_rank[rank] for rank in sorted(by_rank)]


def _resumed_runs(folder: Path, run: RankTotals) -> list[RankTotals]:
    """The earlier runs of its name beside it, back to the one that began at step 1. The oldest comes first."""
    assert run.plan
    kept_through, chain = run.plan.first_step - 1, list[RankTotals]()
    alike = {}
    with contextlib.suppress(OSError):
        for file, head in runs_under(folder.resolve().parent, 1) if kept_through else ():
            if head and (head.info.name, head.info.kind) == (run.info.name, "train"):
                alike[head.info.id] = head.info.started, file
    for started, file in sorted(alike.values(), reverse=True):
        if not (kept_through and started < run.info.started and (totals := _totals(file, kept_through))):
            continue
        if _ended_before(totals, kept_through):  # so the checkpoint is an older run's, and none of its steps were kept
            totals = _totals(file, 0) or totals
        elif totals.plan:
            kept_through = min(kept_through, totals.plan.first_step - 1)
        chain.insert(0, totals)
    return chain


def _totals(file: Path, kept_through: int) -> RankTotals | None:
    with contextlib.suppress(RecordError):
        if head := head_of(file, kept_through):
            return head.catch_up()
    return None


def _ended_before(run: RankTotals, step: int) -> bool:
    """A record without an end may lack its last second."""
    has_end = run.status == "finished" or run.error is not None
    return has_end and (run.last_step.step if run.last_step else 0) < step
