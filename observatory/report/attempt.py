"""One run's folder, and the earlier attempts of its job that lie beside it."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from observatory.core.errors import RecordError
from observatory.core.events import Interval, RunInfo
from observatory.detectors.summary import Summary, summarize
from observatory.detectors.totals import RankTotals
from observatory.report.rank_file import RankFile
from observatory.report.search import rank_files, runs_under

Neighbours = Iterable[tuple[Path, RunInfo]]  # the first file of each run, with its header


class Attempt:
    """`kept_through` is the step from which a later attempt resumed."""

    def __init__(self, first: Path, kept_through: int | None = None) -> None:
        self._first, self.folder, self.kept_through = first, first.parent, kept_through
        self._files: dict[Path, RankFile | None] = {}
        self.ranks: list[RankTotals] = []

    def files(self) -> list[RankFile]:
        """Each rank's file afresh, to read its events one by one."""
        with reading(self.folder):
            return _one_for_each_rank(map(RankFile.open, self._paths()))

    def catch_up(self) -> RankTotals:
        """Reads what is new, and returns the lowest rank."""
        with reading(self.folder):
            for file in self._paths():
                self._files[file] = self._files.get(file) or RankFile.open(file, self.kept_through)
            if not (files := _one_for_each_rank(self._files.values())):
                raise RecordError(
                    f"The files in {self.folder} do not begin as Observatory records do. A crash may have left them "
                    "empty or all zeros, or a copy may have changed their encoding from UTF-8."
                )
            self.ranks = [file.catch_up() for file in files]
        return self.ranks[0]

    def summary(self, earlier: Iterable["Attempt"] = ()) -> Summary:
        damaged = sum(file.damaged if file else 1 for file in self._files.values())
        return summarize(self.ranks, [each.ranks[0] for each in earlier], damaged) | {"path": str(self.folder)}

    def intervals(self) -> Iterator[Interval]:
        """Those of the lowest rank, but for the ones that a later attempt did again."""
        with reading(self.folder):
            for event in (event for file in self.files()[:1] for event in file.events()):
                if isinstance(event, Interval) and (self.kept_through is None or event.step <= self.kept_through):
                    yield event

    def _paths(self) -> list[Path]:
        return list(dict.fromkeys([self._first, *rank_files(self.folder)]))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RecordError(f"Cannot read {error.filename or path}: {error.strerror}.") from None


def neighbours_of(folder: Path) -> Neighbours:
    with contextlib.suppress(OSError):
        yield from ((file, head.info) for file, head in runs_under(folder.resolve().parent, 1) if head)


def resumed_by(run: RankTotals, neighbours: Neighbours) -> list[Attempt]:
    """The earlier runs of its job, back to the one that began at step 1. The oldest comes first."""
    kept_through, chain = (run.first_step or 1) - 1, list[Attempt]()
    for file in _namesakes(run.info, neighbours) if kept_through else ():
        with contextlib.suppress(RecordError):
            totals = (attempt := Attempt(file, kept_through)).catch_up()
            if _ended_before(totals, kept_through):  # so the checkpoint is an older run's, and no step of it was kept
                (attempt := Attempt(file, 0)).catch_up()
            elif totals.first_step:
                kept_through = min(kept_through, totals.first_step - 1)
            chain.insert(0, attempt)
        if not kept_through:
            break
    return chain


def _namesakes(run: RunInfo, neighbours: Neighbours) -> list[Path]:
    """The newest first. `output_dir` tells apart runs of one name, and stands in for a name that has the time in it."""
    earlier = {
        info.id: (file, info) for file, info in neighbours if info.kind == "train" and info.started < run.started
    }
    out, newest_first = output_dir(run), sorted(earlier.values(), key=lambda each: (each[1].started, each[0]))[::-1]
    return (
        [file for file, info in newest_first if info.name == run.name and output_dir(info) in (out, None)]
        or [file for file, info in newest_first if info.name == run.name]
        or [file for file, info in newest_first if out and output_dir(info) == out]
    )


def output_dir(run: RunInfo) -> str | None:
    return None if (out := run.arguments.get("output_dir")) is None else str(out)


def _one_for_each_rank(opened: Iterable[RankFile | None]) -> list[RankFile]:
    """The first file tells the run. Stray copies, and files of other runs, do not count."""
    files = list(filter(None, opened))
    by_rank = {file.info.rank: file for file in reversed(files) if file.info.id == files[0].info.id}
    return [by_rank[rank] for rank in sorted(by_rank)]


def _ended_before(run: RankTotals, step: int) -> bool:
    """A record without an end may lack its last second."""
    has_end = run.status == "finished" or run.error is not None
    return has_end and (run.last_step.step if run.last_step else 0) < step
