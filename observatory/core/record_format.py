"""Format 1 of the record: one JSON object a line. docs/reference/record.md describes it."""

import json
import math
from collections import ChainMap
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from functools import partial
from typing import Any, TypeVar

from observatory.core.events import (
    PHASES,
    WAITING_PHASES,
    ComponentUse,
    DeviceMemory,
    Event,
    GcTotal,
    HostMemory,
    Interval,
    Move,
    PipelineCall,
    Placement,
    Plan,
    Reading,
    RunEnd,
    RunInfo,
    Traffic,
)
from observatory.core.findings import SEVERITIES, Finding

T = TypeVar("T")
FORMAT = 1
FILE_PATTERN = "rank-*.jsonl"
_INTERVALS = ("step", "evaluate", "predict", "save", "between")
_COUNTS = {"rows": "samples", "tok": "tokens", "pad": "padding"}
_KEYS = {
    Reading: "reading",
    Plan: "plan",
    Finding: "finding",
    RunEnd: "end",
    Move: "move",
    Placement: "placement",
    PipelineCall: "call",
}
_UNRECORDED = ("segments", "traced")
_NUMBERS = {"ep": "epochs", "loss": "loss", "lr": "learning_rate", "norm": "grad_norm", "mfu": "mfu"}
_NO_TIME = dict.fromkeys(PHASES, 0)
_BEGINNING = '{"%s":%d,"at":%.6f,"us":[' + ",".join(["%d"] * len(PHASES)) + "]"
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
        return _interval_line(event)
    fields = vars(event).items()
    body = {name: value for name, value in fields if value not in (None, {}) and name not in _UNRECORDED}
    return _dump({_KEYS[type(event)]: plain(body)})


def decode(line: dict[str, Any]) -> Event | None:
    """Returns None for a kind of line that a later release added."""
    for kind in _INTERVALS:
        if kind in line:
            return _interval(kind, line)
    if "reading" in line:
        body = line["reading"]
        return Reading(
            _amount(body["at"]),
            _host(*body["host"]) if "host" in body else None,
            {name: _amount(value) for name, value in body.get("gpu", {}).items()},
            dict(body.get("throttled", {})),
            _count(body.get("dropped", 0)),
            _optional(str, body.get("phase")),
            bool(body.get("stalled")),
        )
    if "finding" in line:
        body = line["finding"]
        if body["severity"] not in SEVERITIES:
            raise ValueError("unknown severity")
        code, message, action, advice = (str(body[key]) for key in ("code", "message", "action", "advice"))
        step = _count(body["step"]) if "step" in body else None
        evidence, corrected = dict(body.get("evidence", {})), _optional(bool, body.get("corrected"))
        return Finding(code, body["severity"], step, message, evidence, action, advice, corrected)
    if "plan" in line:
        return Plan(_count(line["plan"]["first_step"]), _count(line["plan"]["last_step"]))
    if "end" in line:
        body = line["end"]
        if body["status"] not in ("finished", "failed", "killed"):
            raise ValueError("unknown status")
        error, phase = _optional(str, body.get("error")), _optional(str, body.get("phase"))
        return RunEnd(_amount(body["at"]), body["status"], error, _optional(_amount, body.get("epochs")), phase)
    if "move" in line:
        body = line["move"]
        kind, what, source, target, outcome, at = (
            str(body[key]) for key in ("kind", "what", "source", "target", "outcome", "line")
        )
        moved, began, seconds = _optional(_count, body.get("bytes")), _amount(body["began"]), _amount(body["seconds"])
        return Move(kind, what, source, target, moved, began, seconds, outcome, at)
    if "placement" in line:
        body = line["placement"]
        places = {place: _count(amount) for place, amount in body.get("places", {}).items()}
        state, capacity = (_optional(_count, body.get(key)) for key in ("optimizer_state", "capacity"))
        return Placement(str(body["what"]), places, _count(body["gradients"]), state, capacity)
    return _call(line["call"]) if "call" in line else None


def merge_steps(lines: list[dict[str, Any]]) -> Interval:
    """Steps that follow each other, as one interval. Summing columns is far quicker than decoding each line."""
    merged = lines[-1] | {"at": lines[0]["at"]}
    for key in ("us", "wait"):
        if rows := [line[key] for line in lines if key in line]:
            merged[key] = list(map(sum, zip(*rows, strict=True)))
    for key in _COUNTS:
        if counts := [line[key] for line in lines if key in line]:
            merged[key] = sum(counts)
    for key in ("gc", "traffic"):
        sums: dict[tuple[Any, Any], tuple[int, int, int]] = {}
        for first, second, a, b, c in [entry for line in lines if key in line for entry in line[key]]:
            x, y, z = sums.get((first, second), (0, 0, 0))
            sums[first, second] = x + a, y + b, z + c
        merged[key] = [(*name, *amounts) for name, amounts in sums.items()]
    if logs := [line["logged"] for line in lines if "logged" in line]:
        merged["logged"] = dict(ChainMap(*reversed(logs)))
    if spans := [line["spans"] for line in lines if "spans" in line]:
        merged["spans"] = {name: sum(each.get(name, 0) for each in spans) for name in set().union(*spans)}
    if memory := next((line["memory"] for line in reversed(lines) if "memory" in line), None):
        merged["memory"] = memory
    interval = _interval("step", merged)
    interval.count = len(lines)
    if interval.mfu is not None and (us := sum(merged["us"])):
        interval.mfu = sum(line.get("mfu", 0) * sum(line["us"]) for line in lines) / us
    return interval


def _call(body: dict[str, Any]) -> PipelineCall:
    uses = body.get("components", {}).items()
    return PipelineCall(
        str(body["pipeline"]),
        _amount(body["start"]),
        _amount(body["seconds"]),
        _count(body["steps"]),
        str(body["outcome"]),
        {
            name: ComponentUse(_count(calls), _amount(seconds), _optional(_count, peak))
            for name, (calls, seconds, peak) in uses
        },
        _traffic(body["traffic"], 1),
        _optional(_count, body.get("step")),
    )


def _traffic(entries: list[list[Any]], per_second: float) -> list[Traffic]:
    return [
        Traffic(str(via), str(way), _count(n), _count(moved), _amount(time) / per_second)
        for via, way, n, moved, time in entries
    ]


def _amount(value: Any) -> float:
    """A time, a size or a count. Beyond this range a line is damaged, and sums of it could overflow."""
    if not -1 < (number := float(value)) < 1e19:
        raise ValueError("out of range")
    return number if number > 1e-12 else 0.0


def _count(value: Any) -> int:
    return int(value) if _amount(value) else 0


def _optional(cast: Callable[[Any], T], value: Any) -> T | None:
    return None if value is None else cast(value)


def _short(value: float) -> float | str:
    return float(f"{value:.7g}") if math.isfinite(value) else str(value)


def _interval_line(interval: Interval) -> str:
    """What every step has is written by hand, which is quicker than an encoder."""
    seconds, start = interval.seconds, interval.start
    us = _NO_TIME.copy()
    for phase, length in seconds.items():
        us[phase] = round(length * 1e6)
    line = _BEGINNING % (interval.kind, interval.step, start, *us.values())
    for key, name in _COUNTS.items():
        if (value := getattr(interval, name)) is not None:
            line += f',"{key}":{value}'
    for key, name in _NUMBERS.items():
        if (value := getattr(interval, name)) is not None:
            line += f',"{key}":{value:.7g}' if math.isfinite(value) else f',"{key}":"{value}"'
    return f"{line},{_dump(rest)[1:]}" if (rest := _rarer_keys(interval)) else line + "}"


def _rarer_keys(interval: Interval) -> dict[str, Any]:
    line: dict[str, Any] = {}
    if interval.waited:
        line["wait"] = [round(interval.waited.get(phase, 0) * 1e6) for phase in WAITING_PHASES]
    if interval.skipped:
        line["skipped"] = True
    if interval.values:
        line["values"] = {name: _short(value) for name, value in interval.values.items()}
    if interval.logged:
        line["logged"] = {name: _short(value) for name, value in interval.logged.items()}
    if interval.spans:
        line["spans"] = {name: round(seconds * 1e6) for name, seconds in interval.spans.items()}
    if interval.memory:
        line["memory"] = interval.memory
    if interval.gc:
        line["gc"] = [(t.generation, t.phase, t.cycles, round(t.seconds * 1e6), t.collected) for t in interval.gc]
    if interval.traffic:
        line["traffic"] = [(*entry[:4], round(entry.seconds * 1e6)) for entry in interval.traffic]
    return line


def _interval(kind: str, line: dict[str, Any]) -> Interval:
    seconds = {phase: _amount(us) / 1e6 for phase, us in zip(PHASES, line["us"], strict=True) if us}
    interval = Interval(kind, _count(line[kind]), _amount(line["at"]), seconds, skipped="skipped" in line)
    if "wait" in line:
        interval.waited = {phase: _amount(us) / 1e6 for phase, us in zip(WAITING_PHASES, line["wait"], strict=True)}
    if "traffic" in line:
        interval.traffic = _traffic(line["traffic"], 1e6)
    for key, name in _COUNTS.items():
        if key in line:
            setattr(interval, name, _count(line[key]))
    for key, name in _NUMBERS.items():
        if key in line:
            setattr(interval, name, float(line[key]))
    if "values" in line:
        interval.values = {name: float(value) for name, value in line["values"].items()}
    if "logged" in line:
        interval.logged = {name: float(value) for name, value in line["logged"].items()}
    if "spans" in line:
        interval.spans = {name: _amount(us) / 1e6 for name, us in line["spans"].items()}
    if "memory" in line:
        allocated, *others = line["memory"]
        interval.memory = DeviceMemory(
            _count(allocated), *(None if count is None else _count(count) for count in others)
        )
    if "gc" in line:
        interval.gc = [
            GcTotal(_count(g), str(phase), _count(n), _amount(us) / 1e6, _count(c)) for g, phase, n, us, c in line["gc"]
        ]
    return interval


def _host(rss: int, used: int, limit: int, source: str) -> HostMemory:
    return HostMemory(_count(rss), _count(used), _count(limit), str(source))


def _known(kind: type[Any], body: dict[str, Any]) -> dict[str, Any]:
    known = {field.name: field.type for field in fields(kind) if field.name in body}
    casts: dict[object, Any] = {int: _count, float: _amount, dict[str, str] | None: partial(_optional, dict)}
    return {name: casts.get(kind, kind)(body[name]) for name, kind in known.items()}
