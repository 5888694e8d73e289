"""Which run a path means."""

import contextlib
import os
import re
from collections import deque
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from observatory.core.errors import RecordError
from observatory.core.privacy import redacted
from observatory.core.process import is_same_process
from observatory.core.record_format import FILE_PATTERN
from observatory.report.rank_file import RankFile

_SEARCH_DEPTH = 8
_RUN_ID = re.compile(r"\d{8}-\d{6}-[a-z]+-[0-9a-f]{6}")


def all_runs(path: Path) -> dict[Path, RankFile | None]:
    """A file of each run under a path, with its header if that can be read."""
    if not path.exists():
        raise RecordError(f"{redacted(str(path))} does not exist.")
    if path.is_file():
        if not ((head := head_of(path)) or path.match(FILE_PATTERN)):
            raise RecordError(f"{path} is no Observatory record. Name the folder of a run, or one above it.")
        return {path: head}
    heads = dict(runs_under(path, _SEARCH_DEPTH))
    if not heads:
        raise RecordError(
            f"No Observatory record under {path}, down to {_SEARCH_DEPTH} folders deep. "
            "Records go to _observatory: in Trainer's output_dir, and for any other loop in its working folder."
        )
    # Scripts write files of this name too. One of ours that cannot be read is told by the name of its folder.
    return {file: head for file, head in heads.items() if head or _RUN_ID.fullmatch(file.parent.name)} or heads


def find_run(path: Path) -> Path:
    """Returns a file of the run."""
    if path.match(FILE_PATTERN) and path.is_file():
        return path
    if _RUN_ID.fullmatch(str(path)) and not path.exists():  # as `list` prints it
        path = next(
            (file.parent for file, _ in runs_under(Path(), _SEARCH_DEPTH) if file.parent.name == path.name), path
        )
    heads = all_runs(path)

    def started(file: Path) -> float:
        head = heads[file]
        return head.info.started if head else file.stat().st_mtime

    newest_first = sorted(heads, key=started, reverse=True)
    runs = [head for file in newest_first if (head := heads[file]) and head.info.kind != "load"]
    trainings = [head for head in runs if head.info.kind == "train"]
    return next(file for file in newest_first if not _is_follow_up(heads[file], runs, trainings))


def rank_files(folder: Path) -> list[Path]:
    """The lowest rank first, and each before its copies, such as `rank-0 (1).jsonl`."""
    return sorted(folder.glob(FILE_PATTERN), key=lambda file: (len(file.name), file.name))


def runs_under(top: Path, depth: int) -> Iterator[tuple[Path, RankFile | None]]:
    """The first file of each folder that has any. Links are followed, but to no folder twice."""
    waiting, seen = deque([(top, depth)]), set[str]()
    while waiting:
        folder, depth = waiting.popleft()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        try:
            children, has_files = _listing(folder)
        except OSError:
            if folder is top:
                raise
            continue
        head = None
        if has_files and (files := rank_files(folder)):
            yield files[0], (head := head_of(files[0]))
        if depth and not head:
            waiting.extend((child, depth - 1) for child in children)


def head_of(file: Path) -> RankFile | None:
    """None for a record that cannot be read, which must not stand in the way of its neighbours."""
    try:
        return RankFile.open(file)
    except (RecordError, OSError):
        return None


def _listing(folder: Path) -> tuple[list[Path], bool]:
    """Without a system call for each file, since a data set can have millions."""
    children, has_files = [], False
    with os.scandir(folder) as entries:
        for entry in entries:
            has_files = has_files or fnmatchcase(entry.name, FILE_PATTERN)
            with contextlib.suppress(OSError):
                if entry.is_dir() and not entry.name.startswith("."):
                    children.append(folder / entry.name)
    return children, has_files


def _is_follow_up(head: RankFile | None, runs: list[RankFile], trainings: list[RankFile]) -> bool:
    """Such as an evaluate() or a model.cpu() after training, which should not hide the training."""
    if head and head.info.kind == "load":
        return any(is_same_process(other.writer, head.writer) for other in runs) and not head.catch_up().findings
    if not (head and head.info.is_evaluation):
        return False
    training = next((other for other in trainings if is_same_process(other.writer, head.writer)), None)
    return training is not None and (not any(urgency := _urgency(head)) or urgency <= _urgency(training))


def _urgency(head: RankFile) -> tuple[bool, bool, bool]:
    run = head.catch_up()
    return run.status == "running", run.status != "finished", any(found.severity != "info" for found in run.findings)
