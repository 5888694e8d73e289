"""Finds the record of a run, and those of the runs that it resumed, and folds them into a summary."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from observatory.core.errors import RecordError
from observatory.core.process import is_same_process
from observatory.core.record_format import FILE_PATTERN
from observatory.diagnosis.summary import Summary, summarize
from observatory.diagnosis.totals import RankTotals
from observatory.report.rank_file import RankFile

_SEARCH_DEPTH = 4


class Record:
    """The run that a path is, or the newest one under it. Each summary reads only what is new since the last."""

    def __init__(self, path: Path) -> None:
        self._files: dict[Path, RankFile | None] = {}
        self._earlier: list[RankTotals] | None = None
        self.ranks: list[RankTotals] = []
        with reading(path):
            self.folder = find_run(path)

    def files(self) -> list[RankFile]:
        """Each rank's file afresh, to read its events one by one."""
        with reading(self.folder):
            opened = filter(None, map(RankFile.open, self.folder.glob(FILE_PATTERN)))
            return sorted(opened, key=lambda file: file.info.rank)

    def summary(self) -> Summary:
        with reading(self.folder):
            for file in self.folder.glob(FILE_PATTERN):
                self._files[file] = self._files.get(file) or RankFile.open(file)
            by_rank = {file.info.rank: file for file in self._files.values() if file}  # a stray copy counts once
            if not by_rank:
                raise RecordError(f"The files in {self.folder} do not begin as Observatory records do.")
            self.ranks = [by_rank[rank].catch_up() for rank in sorted(by_rank)]
            if self._earlier is None and self.ranks[0].plan:
                self._earlier = _resumed_runs(self.folder, self.ranks[0])
        damaged = sum(file.damaged if file else 1 for file in self._files.values())
        return summarize(self.ranks, self._earlier or ()) | {"path": str(self.folder), "damaged_lines": damaged}


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RecordError(f"Cannot read {error.filename or path}: {error.strerror}.") from None


def find_run(path: Path) -> Path:
    if not path.exists():
        raise RecordError(f"{path} does not exist.")
    if path.is_file():
        if not path.match(FILE_PATTERN):
            raise RecordError(f"{path} is no Observatory record. Name the folder of a run, or one above it.")
        return path.parent
    heads = {folder: _head(folder) for folder in _run_folders(path, _SEARCH_DEPTH)}
    if not heads:
        raise RecordError(f"No Observatory record under {path}. Records go to _observatory in a run's output_dir.")

    def started(folder: Path) -> float:
        head = heads[folder]
        return head.info.started if head else min(folder.glob(FILE_PATTERN), default=folder).stat().st_mtime

    newest_first = sorted(heads, key=started, reverse=True)
    runs = [head for folder in newest_first if (head := heads[folder])]
    return next(folder for folder in newest_first if not _is_afterthought(heads[folder], runs))


def _is_afterthought(head: RankFile | None, newest_first: list[RankFile]) -> bool:
    """Such as an evaluate() or a model.cpu() after training, which should not hide the training."""
    if head is None or head.info.kind not in ("load", "evaluate", "predict"):
        return False
    siblings = [other for other in newest_first if is_same_process(other.writer, head.writer)]
    if head.info.kind == "load":
        return any(other.info.kind != "load" for other in siblings) and not head.catch_up().findings
    training = next((other for other in siblings if other.info.kind == "train"), None)
    return training is not None and (not any(urgency := _urgency(head)) or urgency <= _urgency(training))


def _urgency(head: RankFile) -> tuple[bool, bool, bool]:
    run = head.catch_up()
    return run.status == "running", run.status != "finished", any(found.severity != "info" for found in run.findings)


def _run_folders(folder: Path, depth: int) -> Iterator[Path]:
    if next(folder.glob(FILE_PATTERN), None):
        yield folder
    elif depth and os.access(folder, os.R_OK | os.X_OK):
        for child in folder.iterdir():
            if child.is_dir() and not child.name.startswith("."):
                yield from _run_folders(child, depth - 1)


def _head(folder: Path, kept_through: int | None = None) -> RankFile | None:
    """None for a record that cannot be read, which must not stand in the way of its neighbours."""
    try:
        return RankFile.open(min(folder.glob(FILE_PATTERN), default=folder), kept_through)
    except (RecordError, OSError):
        return None


def _resumed_runs(folder: Path, run: RankTotals) -> list[RankTotals]:
    """The earlier runs of its name beside it, back to the one that began at step 1. The oldest comes first."""
    assert run.plan
    kept_through, chain = run.plan.first_step - 1, list[RankTotals]()
    heads = {other: _head(other) for other in _run_folders(folder.parent, 1)} if kept_through else {}
    alike = {
        o: h.info.started for o, h in heads.items() if h and (h.info.name, h.info.kind) == (run.info.name, "train")
    }
    for other in sorted(alike, key=alike.__getitem__, reverse=True):
        if kept_through and alike[other] < run.info.started and (head := _head(other, kept_through)):
            with contextlib.suppress(RecordError):
                chain.insert(0, totals := head.catch_up())
                kept_through = min(kept_through, totals.plan.first_step - 1 if totals.plan else kept_through)
    return chain
