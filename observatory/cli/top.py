"""Follows a live run in the terminal."""

import contextlib
import time
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from observatory.core.errors import RecordError
from observatory.core.text import duration, printable
from observatory.detectors.summary import Summary
from observatory.detectors.totals import RankTotals
from observatory.report.facts import facts
from observatory.report.job import whole
from observatory.report.reader import Record
from observatory.report.terminal import render_finding

_SUCCESSOR_WAIT = 10.0
_RECENT = 10
_FINDINGS = 3
_BARS = "▁▂▃▄▅▆▇█"


def follow(folder: Path, interval: float, once: bool) -> None:
    """Until the run ends. Into a pipe it prints one frame after another."""
    record, console = Record(folder), Console()
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while True:
            try:
                summary = record.summary()
            except RecordError:
                if not (record.ranks and record.ranks[0].info.kind == "load"):
                    raise
                record = _successor(folder, record.ranks[0].info.started)
                continue
            frame = _frame(whole(summary), record.ranks[0], console.encoding)
            if once or summary["status"] != "running":
                break
            if console.is_terminal:
                live.update(frame, refresh=True)
            else:
                console.print(frame, "")
            time.sleep(interval)
        live.update("")
    console.print(frame)


def _successor(folder: Path, started: float) -> Record:
    """The record of a load is deleted when the run that it precedes takes over its events."""
    deadline = time.monotonic() + _SUCCESSOR_WAIT
    while time.monotonic() < deadline:
        with contextlib.suppress(RecordError):
            if (record := Record(folder)).summary()["started"] > started:
                return record
        time.sleep(0.2)
    raise RecordError(f"The loading has ended, and the run that follows it is not under {folder}. Name its output_dir.")


def _frame(summary: Summary, rank: RankTotals, encoding: str) -> RenderableType:
    def text(line: str, style: str = "") -> Text:
        return Text(line.encode(encoding, "backslashreplace").decode(encoding), style)

    is_healthy = summary["verdict"].endswith("healthy.")
    parts: list[RenderableType] = [text(printable(summary["verdict"]), "bold green" if is_healthy else "bold yellow")]
    step, last, buckets = summary["global_step"], summary["planned_steps"], rank.history.buckets
    if step and last:
        recent = buckets[1:][-_RECENT:] or buckets
        pace = sum(sum(s.seconds.values()) for s in recent) / sum(s.steps for s in recent)
        left = f", {duration(max(last - step, 0) * pace)} left" if summary["status"] == "running" else ""
        parts += [
            ProgressBar(last, step, width=60),
            text(f"\nstep {step:,} of {last:,}, {duration(pace)} a step{left}"),
        ]
    if len(buckets) > 2 and encoding.startswith("utf"):
        paces = [sum(s.seconds.values()) / s.steps for s in buckets[1:][-60:]]
        parts.append(text("pace    " + "".join(_BARS[int(7 * pace / (max(paces) or 1))] for pace in paces)))
    parts += [text(f"{label:<8}{printable(value)}") for label, value in facts(summary)]
    parts += [text("\n" + render_finding(found, len(summary["ranks"]))) for found in summary["findings"][-_FINDINGS:]]
    return Group(*parts)
