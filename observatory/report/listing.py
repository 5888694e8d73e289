"""`observatory list`: the jobs under a folder."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from observatory.core.errors import RecordError
from observatory.core.events import RunInfo
from observatory.report.attempt import output_dir, reading
from observatory.report.brief import Brief, brief_of, keep, kept, record_size
from observatory.report.rank_file import RankFile
from observatory.report.reader import Record, as_typed
from observatory.report.search import all_runs

Row = dict[str, Any]
_WORTH_PROCESSES = 32 << 20  # bytes to read
_COST_OF_A_RUN = 16 << 10  # opening and summing up, in bytes of reading
_MOST_PROCESSES = 8


class _Unread(NamedTuple):
    file: Path
    size: int
    namesakes: list[tuple[Path, RunInfo]]  # the earlier ones beside it


def list_runs(top: Path) -> list[Row]:
    """The oldest first. A job that was resumed is one row, and so is a training with its `evaluate()`."""
    with reading(top := as_typed(top)):
        heads = all_runs(top)
    readable = {file: head for file, head in heads.items() if head}
    readable = dict(sorted(readable.items(), key=lambda item: item[1].info.started))
    briefs = _briefs(readable, whole_folder=top.is_dir() and any(file.parent != top for file in heads))
    resumed = {(file.parent.parent, run) for file, brief in briefs.items() for run in brief.get("continues", ())}
    training = {(head.writer.machine, head.writer.pid) for head in readable.values() if head.info.kind == "train"}
    given, rows = {head.info.id: head.info.arguments for head in readable.values()}, []
    for file, head in readable.items():
        info, brief = head.info, briefs[file]
        is_aside = (info.is_evaluation or info.kind == "load") and (head.writer.machine, head.writer.pid) in training
        is_quiet = brief["status"] == "finished" and not brief["faults"]
        if (file.parent.parent, info.id) not in resumed and not (is_aside and is_quiet):
            names = {"run": info.id, "name": info.name, "kind": info.kind, "started": info.started}
            # A loop that resumes begins its record before it reads a loader, and so lacks the batch size.
            earlier = {name: value for run in brief.get("attempts", ()) for name, value in given.get(run, {}).items()}
            rows.append(names | {"path": str(file.parent)} | brief | {"arguments": earlier | info.arguments})
    return rows + [_without_header(file) for file, head in heads.items() if not head]


def _briefs(heads: dict[Path, RankFile], whole_folder: bool) -> dict[Path, Brief]:
    if not whole_folder:  # one run, whose earlier attempts lie outside what was searched
        return {file: brief_of(Record(file).summary()) for file in heads}
    briefs, unread = {}, []
    namesakes: dict[tuple[object, ...], list[tuple[Path, RunInfo]]] = defaultdict(list)
    for file, head in heads.items():
        size, parent, out = 0, Path(os.path.realpath(file.parent)).parent, output_dir(head.info)
        of_name, of_output = namesakes[parent, "name", head.info.name], namesakes[parent, "out", out] if out else []
        earlier = of_name or of_output
        with contextlib.suppress(OSError):
            size = record_size(file.parent)
        if brief := kept(file.parent, head.info.id, size, len(earlier)):
            briefs[file] = brief
        else:
            unread.append(_Unread(file, size, earlier[:]))
        if head.info.kind == "train":
            of_name.append((file, head.info))
            of_output.append(of_name[-1])
    return briefs | dict(zip((each.file for each in unread), _read_all(unread), strict=True))


def _read_all(unread: Sequence[_Unread]) -> list[Brief]:
    processes = min(os.cpu_count() or 1, _MOST_PROCESSES, len(unread))
    if processes < 2 or sum(each.size + _COST_OF_A_RUN for each in unread) < _WORTH_PROCESSES:
        return list(map(_read, unread))
    with ProcessPoolExecutor(processes) as pool:
        return list(pool.map(_read, unread, chunksize=1 + len(unread) // (4 * processes)))


def _read(run: _Unread) -> Brief:
    try:
        summary = Record(run.file, run.namesakes).summary()
    except RecordError as error:
        return _unreadable(error)
    brief, attempts = brief_of(summary), summary["attempts"]
    if all(attempt["status"] != "running" for attempt in attempts):
        keep(run.file.parent, brief, run.size, len(run.namesakes) if (attempts[-1]["first_step"] or 1) > 1 else None)
    return brief


def _without_header(file: Path) -> Row:
    try:
        summary = Record(file).summary()  # from its other ranks
    except RecordError as error:
        names = {"run": file.parent.name, "name": file.parent.name, "path": str(file.parent), "arguments": {}}
        return names | _unreadable(error)
    return {key: summary[key] for key in ("run", "name", "kind", "started", "path", "arguments")} | brief_of(summary)


def _unreadable(error: RecordError) -> Brief:
    return {"status": "unreadable", "verdict": str(error)}
