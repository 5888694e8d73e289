"""`observatory.load`: a run as Python data."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from observatory.core.events import PHASES, Interval
from observatory.detectors.summary import Summary
from observatory.report.job import whole
from observatory.report.reader import Record

Row = dict[str, Any]
_MEASURED = ("loss", "learning_rate", "grad_norm", "samples", "tokens", "padding", "mfu")
_OURS = {"step", "attempt", "time", "seconds", "skipped", "device_allocated", "device_peak", *_MEASURED, *PHASES}


class LoadedRun:
    """What `observatory.load` returns.

    Attributes:
        summary: What `observatory report --json` prints.
        findings: A dict for each finding, of all attempts.
    """

    def __init__(self, record: Record) -> None:
        self._record = record
        self.summary: Summary = record.summary()
        self.findings: list[Row] = whole(self.summary)["findings"]

    @cached_property
    def steps(self) -> list[Row]:
        """A flat dict for each optimizer step, of all attempts. They are read at the first use."""
        return _rows(self._record.intervals(), [attempt["started"] for attempt in self.summary["attempts"]])

    def __repr__(self) -> str:
        return f"<{self.summary['name']}: {whole(self.summary)['verdict']}>"


def load(folder: str | os.PathLike[str] | None = None) -> LoadedRun:
    """Reads the run that `observatory report` shows. It needs no torch, and a job that was resumed is one run.

    Args:
        folder: A run's record, or a folder whose newest run is read. Default: `OBSERVATORY_DIR`, else the working
            folder.

    Returns:
        The run. Its `summary` is what `observatory report --json` prints. Its `findings` and `steps` are lists of
        dicts. A step has `step`, `loss`, the seconds of each phase, evaluation metrics and your own numbers.

    Raises:
        RecordError: The folder has no record that can be read.

    Example:
        ```python
        run = observatory.load("runs/first")
        print(run.summary["verdict"], [step["loss"] for step in run.steps])
        ```
    """
    return LoadedRun(Record(Path(folder or os.environ.get("OBSERVATORY_DIR", "").strip() or ".")))


def _rows(intervals: Iterable[tuple[int, Interval]], started: list[float]) -> list[Row]:
    rows: list[Row] = []
    logs: list[tuple[Row, dict[str, float]]] = []
    taken, memory = set(_OURS), Row()
    for attempt, interval in intervals:
        if interval.memory:  # which is recorded only when it has changed
            memory = {"device_allocated": interval.memory.allocated, "device_peak": interval.memory.peak}
        if interval.kind == "step":
            rows.append(_row(interval, attempt, started[attempt - 1]) | memory)
        elif not rows or rows[-1]["step"] != interval.step:
            continue
        elif interval.kind in ("evaluate", "save"):
            rows[-1][interval.kind] += interval.duration
        row = rows[-1]
        for name, value in interval.values.items():
            row[column := f"{interval.kind}/{name}" if name in _OURS else name] = value
            taken.add(column)
        for name, seconds in interval.spans.items():
            taken.add(column := f"span/{name}")
            row[column] = row.get(column, 0.0) + seconds
        if interval.logged:
            logs.append((row, interval.logged))
    columns = _columns({name for _, logged in logs for name in logged}, taken)
    for row, logged in logs:
        row.update((columns[name], value) for name, value in logged.items())
    return rows


def _row(step: Interval, attempt: int, started: float) -> Row:
    measured = {name: value for name in _MEASURED if (value := getattr(step, name)) is not None}
    times = {"time": started + step.start, "seconds": step.duration} | dict.fromkeys(PHASES, 0.0) | step.seconds
    return {"step": step.step, "loss": None} | measured | {"skipped": step.skipped, "attempt": attempt} | times


def _columns(names: set[str], taken: set[str]) -> dict[str, str]:
    """A user's number keeps its name, unless one of ours has it."""
    columns, used = {name: name for name in names - taken}, taken | names
    for name in sorted(names & taken):
        column = name
        while column in used:
            column = f"logged/{column}"
        used.add(columns.setdefault(name, column))
    return columns
