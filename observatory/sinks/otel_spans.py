"""Each step, evaluation and checkpoint as a trace of its own."""

import heapq
import itertools
import secrets
from collections.abc import Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from observatory.core.events import Event, Interval, RunEnd, RunInfo, Segment
from observatory.core.findings import Finding
from observatory.core.metrics import Point
from observatory.core.version import VERSION
from observatory.diagnosis.sampling import TraceSampler

_ROOTS = {"step": "train.step", "evaluate": "evaluate", "predict": "predict", "save": "checkpoint"}
_ATTRIBUTES = ("samples", "tokens", "epochs", "loss", "learning_rate", "grad_norm", "mfu")
_MOST_SEGMENTS = 48
_MOST_PAUSES = 16


class _OwnIds(RandomIdGenerator):
    """The SDK's ids come from the global `random`: it would shift the user's draws, and repeat with their seed."""

    def generate_span_id(self) -> int:
        return secrets.randbits(64) or 1

    def generate_trace_id(self) -> int:
        return secrets.randbits(128) or 1


class OtelSpanSink:
    def __init__(self, info: RunInfo, provider: Any, owned: bool, per_second: float) -> None:
        self._provider, self._owned = provider, owned
        self._tracer = provider.get_tracer("observatory", VERSION)
        if type(getattr(self._tracer, "id_generator", None)) is RandomIdGenerator:
            self._tracer.id_generator = _OwnIds()
        self._origin = round(info.started * 1e9)
        self._common = {"observatory.run": info.name, "observatory.run_id": info.id, "observatory.rank": info.rank}
        self._sampler = TraceSampler(per_second)
        self._waiting: list[Finding] = []
        self._now = 0.0

    def write(self, events: Sequence[Event], points: Sequence[Point]) -> None:
        self._waiting += [event for event in events if isinstance(event, Finding)]
        for event in events:
            if isinstance(event, Interval):
                self._now = event.start + event.duration
                if event.kind in _ROOTS:
                    findings = self._take(event.step)
                    if event.kind != "step" or self._sampler.keeps(event, bool(findings)):
                        self._trace(event, findings)
            elif isinstance(event, RunEnd):
                self._end(event)

    def close(self) -> None:
        if self._owned:
            self._provider.shutdown()

    def _take(self, step: int) -> list[Finding]:
        due = [found for found in self._waiting if (found.step or 0) <= step]
        if due:
            self._waiting = [found for found in self._waiting if (found.step or 0) > step]
        return due

    def _trace(self, interval: Interval, findings: list[Finding]) -> None:
        values = {name: getattr(interval, name) for name in _ATTRIBUTES} | {"step": interval.step}
        values |= {f"values.{name}": value for name, value in interval.values.items()}
        attributes = {f"observatory.{name}": value for name, value in values.items() if value is not None}
        root = self._root(_ROOTS[interval.kind], interval.start, attributes, findings)
        parent = trace.set_span_in_context(root, Context())
        for phase, start, seconds in _phases(interval):
            self._tracer.start_span(phase, parent, start_time=self._time(start)).end(self._time(start + seconds))
        for pause in heapq.nlargest(_MOST_PAUSES, interval.pauses, key=lambda pause: pause.seconds):
            details = {
                "cpython.gc.generation": pause.generation,
                "observatory.collected": pause.collected,
                "observatory.phase": pause.phase,
            }
            span = self._tracer.start_span("gc", parent, attributes=details, start_time=self._time(pause.start))
            span.end(self._time(pause.start + pause.seconds))
        root.end(self._time(self._now))

    def _end(self, end: RunEnd) -> None:
        """A trace for the outcome, which also carries the findings of a step that never ended."""
        root = self._root("run.end", end.at, {"observatory.status": end.status}, self._waiting)
        if end.error:
            root.set_status(trace.Status(trace.StatusCode.ERROR, end.error))
        root.end(self._time(end.at))

    def _root(self, name: str, start: float, attributes: dict[str, Any], findings: list[Finding]) -> Any:
        time = self._time(start)
        root = self._tracer.start_span(name, Context(), attributes=self._common | attributes, start_time=time)
        for found in findings:
            details = {key: getattr(found, key) for key in ("severity", "message", "action", "advice")}
            root.add_event(found.code, details, time)
            if found.severity == "error":
                root.set_status(trace.Status(trace.StatusCode.ERROR, found.code))
        return root

    def _time(self, seconds: float) -> int:
        return self._origin + round(seconds * 1e9)


def _phases(interval: Interval) -> list[Segment]:
    """With very many micro-batches, each phase becomes one span of its total length."""
    segments = [segment for segment in interval.segments if segment.phase != "other"]
    if len(segments) <= _MOST_SEGMENTS:
        return segments
    totals = {phase: seconds for phase, seconds in interval.seconds.items() if phase not in ("other", "gc")}
    starts = itertools.accumulate(totals.values(), initial=interval.start)
    return [Segment(phase, start, seconds) for (phase, seconds), start in zip(totals.items(), starts, strict=False)]
