"""A run in Chrome's trace event format, which Perfetto opens. Each rank is a process."""

import json
from collections.abc import Iterator
from typing import Any, TextIO

from observatory.core.events import Event, Interval, Move, PipelineCall, Reading
from observatory.core.findings import Finding
from observatory.core.record_format import plain
from observatory.report.reader import Record

_TRACKS = {"steps": 1, "loads and pipelines": 2}
_Slice = dict[str, Any]


def write_trace(record: Record, out: TextIO) -> None:
    files = record.files()
    origin = min([file.info.started for file in files] + [m.began for rank in record.ranks for m in rank.moves])
    separator = '{"displayTimeUnit":"ms","traceEvents":[\n'
    for file in files:
        rank, started = file.info.rank, file.info.started
        for piece in _pieces(rank, started, file.events()):
            piece["ts"] = round((piece.get("ts", origin - started) + started - origin) * 1e6)
            if "dur" in piece:
                piece["dur"] = max(int(piece["dur"] * 1e6) - 1, 0)  # rounding must not make neighbours overlap
            out.write(separator + json.dumps(plain({"pid": rank + 1, "tid": 1} | piece)))
            separator = ",\n"
    out.write("\n]}\n")


def _pieces(rank: int, started: float, events: Iterator[Event]) -> Iterator[_Slice]:
    yield {"ph": "M", "name": "process_name", "args": {"name": f"rank {rank}"}}
    for name, track in _TRACKS.items():
        yield {"ph": "M", "name": "thread_name", "tid": track, "args": {"name": name}}
    now = 0.0
    for event in events:
        if isinstance(event, Interval):
            now = event.start + event.duration
            yield from _interval(event)
        elif isinstance(event, Move):
            yield _slice(f"{event.kind} {event.what}", event.began - started, event.seconds, vars(event)) | {"tid": 2}
        elif isinstance(event, PipelineCall):
            details = {"steps": event.steps} | {name: use.seconds for name, use in event.components.items()}
            yield _slice(event.pipeline, event.start, event.seconds, details) | {"tid": 2}
        elif isinstance(event, Finding):
            details = {"step": event.step, "message": event.message, "action": event.action}  # type: ignore[dict-item]
            yield {"ph": "i", "s": "p", "name": event.code, "ts": now, "args": details}
        elif isinstance(event, Reading) and event.host:
            yield {"ph": "C", "name": "host memory", "ts": event.at, "args": {"bytes": event.host.used}}


def _interval(interval: Interval) -> Iterator[_Slice]:
    """The record has each phase's total, so the phases of a step are laid end to end."""
    details = {"step": interval.step, "loss": interval.loss, "samples": interval.samples}
    yield _slice(interval.kind, interval.start, interval.duration, details)
    start = interval.start
    for phase, seconds in interval.seconds.items():
        yield _slice(phase, start, seconds, {})
        start += seconds
    if interval.memory:
        yield {"ph": "C", "name": "device memory", "ts": start, "args": {"bytes": interval.memory.allocated}}


def _slice(name: str, start: float, seconds: float, details: dict[str, Any]) -> _Slice:
    return {"ph": "X", "name": name, "ts": start, "dur": seconds, "args": details}
