"""Format 1 of the record: one JSON object a line. docs/record.md describes it."""

import json
import math
from dataclasses import asdict, dataclass, fields
from typing import Any

from observatory.core.events import (
    PHASES,
    DeviceMemory,
    Event,
    GcTotal,
    HostMemory,
    Interval,
    Plan,
    Reading,
    RunEnd,
    RunInfo,
)
from observatory.core.findings import SEVERITIES, Finding

FORMAT = 1
FILE_PATTERN = "rank-*.jsonl"
_INTERVALS = ("step", "evaluate", "predict", "save", "between")
_COUNTS = ("samples", "tokens")
_NUMBERS = {"epochs": "epochs", "loss": "loss", "lr": "learning_rate", "norm": "grad_norm", "mfu": "mfu"}
_dump = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=str).encode


@dataclass(frozen=True)
class Writer:
    """Who writes a record, so that a reader can tell a run that goes on from one that was killed."""

    pid: int
    created: float  # tells the process from a later one with its pid
    machine: str
    heartbeat: float


def file_name(rank: int) -> str:
    return FILE_PATTERN.replace("*", str(rank))


def plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become the strings that float() reads back."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def encode_header(info: RunInfo, writer: Writer) -> str:
    return _dump({"format": FORMAT, "run": asdict(info), "writer": asdict(writer)})


def decode_header(line: dict[str, Any]) -> tuple[RunInfo, Writer]:
    return RunInfo(**_known(RunInfo, line["run"])), Writer(**_known(Writer, line["writer"]))


def encode(event: Event) -> str:
    if isinstance(event, Interval):
        return _dump(_interval_line(event))
    key = {Reading: "reading", Plan: "plan", Finding: "finding", RunEnd: "end"}[type(event)]
    body = {name: value for name, value in vars(event).items() if value is not None and value != {}}
    return _dump({key: plain(body)})


def decode(line: dict[str, Any]) -> Event | None:
    """Returns None for a kind of line that a later release added."""
    for kind in _INTERVALS:
        if kind in line:
            return _interval(kind, line)
    if "reading" in line:
        body = line["reading"]
        return Reading(
            float(body["at"]),
            _host(*body["host"]) if "host" in body else None,
            _floats(body.get("gpu", {})),
            dict(body.get("throttled", {})),
            int(body.get("dropped", 0)),
        )
    if "finding" in line:
        body = line["finding"]
        if body["severity"] not in SEVERITIES:
            raise ValueError("unknown severity")
        code, message, action, advice = (str(body[key]) for key in ("code", "message", "action", "advice"))
        step = int(body["step"]) if "step" in body else None
        return Finding(code, body["severity"], step, message, dict(body.get("evidence", {})), action, advice)
    if "plan" in line:
        return Plan(int(line["plan"]["first_step"]), int(line["plan"]["last_step"]))
    if "end" in line:
        body = line["end"]
        error, epochs = body.get("error"), body.get("epochs")
        return RunEnd(float(body["at"]), str(body["status"]), error and str(error), epochs and float(epochs))
    return None


def _short(value: float) -> float | str:
    return float(f"{value:.7g}") if math.isfinite(value) else str(value)


def _interval_line(interval: Interval) -> dict[str, Any]:
    seconds = interval.seconds
    line: dict[str, Any] = {
        interval.kind: interval.step,
        "at": round(interval.start, 6),
        "us": [round(seconds.get(phase, 0) * 1e6) for phase in PHASES],
    }
    for name in _COUNTS:
        if (value := getattr(interval, name)) is not None:
            line[name] = value
    for key, name in _NUMBERS.items():
        if (value := getattr(interval, name)) is not None:
            line[key] = _short(value)
    if interval.skipped:
        line["skipped"] = True
    if interval.values:
        line["values"] = {name: _short(value) for name, value in interval.values.items()}
    if interval.memory:
        line["memory"] = interval.memory
    if interval.gc:
        line["gc"] = [(t.generation, t.phase, t.cycles, round(t.seconds * 1e6), t.collected) for t in interval.gc]
    return line


def _interval(kind: str, line: dict[str, Any]) -> Interval:
    seconds = {phase: us / 1e6 for phase, us in zip(PHASES, line["us"], strict=True) if us}
    interval = Interval(kind, int(line[kind]), float(line["at"]), seconds, skipped="skipped" in line)
    for name in _COUNTS:
        if name in line:
            setattr(interval, name, int(line[name]))
    for key, name in _NUMBERS.items():
        if key in line:
            setattr(interval, name, float(line[key]))
    if "values" in line:
        interval.values = _floats(line["values"])
    if "memory" in line:
        allocated, *others = line["memory"]
        interval.memory = DeviceMemory(int(allocated), *(None if count is None else int(count) for count in others))
    if "gc" in line:
        interval.gc = [GcTotal(int(g), str(phase), int(n), us / 1e6, int(c)) for g, phase, n, us, c in line["gc"]]
    return interval


def _host(rss: int, used: int, limit: int, source: str) -> HostMemory:
    return HostMemory(int(rss), int(used), int(limit), str(source))


def _floats(values: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items()}


def _known(kind: type[Any], body: dict[str, Any]) -> dict[str, Any]:
    known = {field.name: field.type for field in fields(kind) if field.name in body}
    return {name: cast(body[name]) for name, cast in known.items() if callable(cast)}
