"""Finds the record of a run and folds it into a summary."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from observatory.core import record_format
from observatory.core.errors import RecordError
from observatory.core.events import RunInfo
from observatory.core.process import is_alive
from observatory.core.record_format import Writer
from observatory.diagnosis.summary import RankTotals, Summary, summarize

MAX_LINE_BYTES = 1 << 20
_SEARCH_DEPTH = 4
_DAMAGE = (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError, RecursionError)


def read_summary(path: Path) -> Summary:
    """The run that `path` is, or the newest one under it."""
    try:
        folder = find_run(path)
        ranks, damaged = [], 0
        for file in folder.glob(record_format.FILE_PATTERN):
            totals, lines = _read_rank(file)
            damaged += lines
            ranks += [totals] if totals else []
    except OSError as error:
        raise RecordError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    if not ranks:
        raise RecordError(f"The files in {folder} do not begin as Observatory records do.")
    return summarize(sorted(ranks, key=lambda rank: rank.info.rank)) | {"path": str(folder), "damaged_lines": damaged}


def find_run(path: Path) -> Path:
    if not path.exists():
        raise RecordError(f"{path} does not exist.")
    if path.is_file():
        if not path.match(record_format.FILE_PATTERN):
            raise RecordError(f"{path} is no Observatory record. Name the folder of a run, or one above it.")
        return path.parent
    folders = list(_run_folders(path, _SEARCH_DEPTH))
    if not folders:
        raise RecordError(f"No Observatory record under {path}. Records go to _observatory in a run's output_dir.")
    return max(folders, key=_started)


def _run_folders(folder: Path, depth: int) -> Iterator[Path]:
    if next(folder.glob(record_format.FILE_PATTERN), None):
        yield folder
    elif depth and os.access(folder, os.R_OK | os.X_OK):
        for child in folder.iterdir():
            if child.is_dir() and not child.name.startswith("."):
                yield from _run_folders(child, depth - 1)


def _started(folder: Path) -> float:
    file = min(folder.glob(record_format.FILE_PATTERN))
    try:
        return float(next(_lines(file))["run"]["started"])  # type: ignore[index]
    except (*_DAMAGE, StopIteration):
        return file.stat().st_mtime


def _lines(file: Path) -> Iterator[dict[str, Any] | None]:
    """Yields None for a damaged line. A torn last line is what a killed writer leaves, and is passed over."""
    with open(file, "rb") as stream:
        while raw := stream.readline(MAX_LINE_BYTES + 1):
            if len(raw) > MAX_LINE_BYTES:
                raise RecordError(f"{file} has a line of over {MAX_LINE_BYTES:,} bytes, so it is no record of ours.")
            if raw.isspace():
                continue
            try:
                line = json.loads(raw.decode("utf-8-sig"))
            except _DAMAGE:
                if not raw.endswith(b"\n"):
                    return
                line = None
            yield line if isinstance(line, dict) else None


def _header(file: Path, line: dict[str, Any] | None) -> tuple[RunInfo, Writer] | None:
    if line is None or not isinstance(line.get("format"), int):
        return None
    if line["format"] > record_format.FORMAT:
        raise RecordError(
            f"{file} has format {line['format']}, and this release reads up to {record_format.FORMAT}. "
            "Upgrade trainer-observatory."
        )
    try:
        return record_format.decode_header(line)
    except _DAMAGE:
        return None


def _read_rank(file: Path) -> tuple[RankTotals | None, int]:
    lines = _lines(file)
    header = _header(file, next(lines, None))
    if header is None:
        return None, 1
    info, writer = header
    # Asked before the lines are read: a writer that ends in between must not pass for killed.
    alive = is_alive(writer)
    if alive is None:
        alive = time.time() - file.stat().st_mtime < 3 * writer.heartbeat + 30
    totals, damaged = RankTotals(info), 0
    for line in lines:
        try:
            if line is None:
                damaged += 1
            elif event := record_format.decode(line):
                totals.add(event)
        except _DAMAGE:
            damaged += 1
    if totals.status == "running" and not alive:
        totals.status = "killed"
    return totals, damaged
