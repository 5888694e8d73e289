"""Each step, evaluation, checkpoint, load, move and pipeline call as a trace of its own."""

import heapq
import itertools
import secrets
from collections.abc import Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from observatory.core import spans
from observatory.core.events import (
    Event,
    Interval,
    Move,
    PipelineCall,
    RunEnd,
    RunInfo,
    Segment,
    Traffic,
)
from observatory.core.findings import Finding
from observatory.core.version import VERSION

_ATTRIBUTES = ("samples", "tokens", "epochs", "loss", "learning_rate", "grad_norm", "mfu")
_MOST_SEGMENTS = 48
_MOST_PAUSES = 16
_MOST_CALL_SPANS = 600


def root_span_id(trace_id: int) -> int:
    return trace_id >> 64 or 1


class _OwnIds(RandomIdGenerator):
    """The SDK's ids come from the global `random`: it would shift the user's draws, and repeat with their seed."""

    chosen: int | None = None  # for the next root span

    def generate_span_id(self) -> int:
        return root_span_id(self.chosen) if self.chosen else secrets.randbits(64) or 1

    def generate_trace_id(self) -> int:
        return self.chosen or secrets.randbits(128) or 1


class OtelSpanSink:
    def __init__(self, info: RunInfo, provider: Any, owned: bool) -> None:
        self._provider, self._owned = provider, owned
        self._tracer = provider.get_tracer("observatory", VERSION)
        self._ids = _OwnIds()
        if type(getattr(self._tracer, "id_generator", None)) in (RandomIdGenerator, _OwnIds):
            self._tracer.id_generator = self._ids
        self._origin = round(info.started * 1e9)
        self._common = {"observatory.run": info.name, "observatory.run_id": info.id, "observatory.rank": info.rank}
        self._waiting: list[Finding] = []
        self._now = 0.0

    def write(self, events: Sequence[Event]) -> None:
        self._waiting += [event for event in events if isinstance(event, Finding)]
        for event in events:
            if isinstance(event, Interval):
                self._now = event.start + event.duration
                if event.kind in spans.ROOTS and (event.kind != "step" or event.trace_id):
                    self._trace(event, self._take(event.step))
                elif event.kind == "between" and event.trace_id:
                    for name, start, seconds in event.span_segments:
                        self._finish(
                            self._root(name, start, _attributes({"step": event.step}), []), "ok", start + seconds
                        )
            elif isinstance(event, Move) and not event.traced:
                self._move(event)
            elif isinstance(event, PipelineCall):
                self._call(event)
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
        values |= {f"logged.{name}": value for name, value in interval.logged.items()}
        self._ids.chosen = interval.trace_id
        root = self._root(spans.ROOTS[interval.kind], interval.start, _attributes(values, interval.traffic), findings)
        self._ids.chosen = None
        parent = trace.set_span_in_context(root, Context())
        for phase, start, seconds in _phases(interval):
            self._tracer.start_span(phase, parent, start_time=self._time(start)).end(self._time(start + seconds))
        self._own_spans(interval.span_segments, parent)
        for pause in heapq.nlargest(_MOST_PAUSES, interval.pauses, key=lambda pause: pause.seconds):
            details = {
                "cpython.gc.generation": pause.generation,
                "observatory.collected": pause.collected,
                "observatory.phase": pause.phase,
            }
            span = self._tracer.start_span(spans.GC, parent, attributes=details, start_time=self._time(pause.start))
            span.end(self._time(pause.start + pause.seconds))
        root.end(self._time(self._now))

    def _own_spans(self, segments: Sequence[Segment], root: Context) -> None:
        """One that lies within another is its child."""
        around: list[tuple[float, Context]] = []
        for name, start, seconds in sorted(segments, key=lambda segment: (segment.start, -segment.seconds)):
            around = [each for each in around if start + seconds <= each[0]]
            span = self._tracer.start_span(name, around[-1][1] if around else root, start_time=self._time(start))
            span.end(self._time(start + seconds))
            around.append((start + seconds, trace.set_span_in_context(span, Context())))

    def _move(self, move: Move) -> None:
        start = move.began - self._origin / 1e9
        values = {name: getattr(move, name) for name in ("what", "source", "target", "bytes", "outcome", "line")}
        self._finish(self._root(move.kind, start, _attributes(values), []), move.outcome, start + move.seconds)

    def _call(self, call: PipelineCall) -> None:
        """What follows the last scheduler step, such as decoding, belongs to no denoising step."""
        values = {"pipeline": call.pipeline, "steps": call.steps, "outcome": call.outcome, "step": call.step}
        values |= {f"peak_bytes.{name}": use.peak for name, use in call.components.items()}
        findings = self._take(1 << 62) if call.step is None else []
        root = self._root(spans.CALL, call.start, _attributes(values, call.traffic), findings)
        parents = [trace.set_span_in_context(root, Context())]
        ends = [0.0]
        for name, start, seconds in call.segments[:_MOST_CALL_SPANS]:
            if start >= ends[-1] - 1e-9 and len(parents) > 1:
                parents.pop()
            span = self._tracer.start_span(name, parents[-1], start_time=self._time(start))
            span.end(self._time(start + seconds))
            if name == spans.DENOISING_STEP:
                parents.append(trace.set_span_in_context(span, Context()))
                ends.append(start + seconds)
        self._finish(root, call.outcome, call.start + call.seconds)

    def _finish(self, root: Any, outcome: str, end: float) -> None:
        if outcome != "ok":
            root.set_status(trace.Status(trace.StatusCode.ERROR, outcome))
        root.end(self._time(end))

    def _end(self, end: RunEnd) -> None:
        """A trace for the outcome, which also carries the findings of a step that never ended."""
        root = self._root(spans.END, end.at, {"observatory.status": end.status}, self._waiting)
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


def _attributes(values: dict[str, Any], traffic: Sequence[Traffic] = ()) -> dict[str, Any]:
    for way in traffic:
        values |= {f"{way.via}.{way.direction}_bytes": way.bytes, f"{way.via}.{way.direction}_seconds": way.seconds}
    return {f"observatory.{name}": value for name, value in values.items() if value is not None}


def _phases(interval: Interval) -> list[Segment]:
    """With very many micro-batches, each phase becomes one span of its total length."""
    segments = [segment for segment in interval.segments if segment.phase != "other"]
    if len(segments) <= _MOST_SEGMENTS:
        return segments
    totals = {phase: seconds for phase, seconds in interval.seconds.items() if phase not in ("other", "gc")}
    starts = itertools.accumulate(totals.values(), initial=interval.start)
    return [Segment(phase, start, seconds) for (phase, seconds), start in zip(totals.items(), starts, strict=False)]
