"""Events as metric points. A batch of events gives one point a series, except for histograms."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

from observatory.core import metrics as m
from observatory.core.events import Event, Interval, Move, PipelineCall, Placement, Plan, Reading, RunEnd, Traffic
from observatory.core.findings import CATALOG, Finding
from observatory.core.metrics import Metric, Point

_GPU_GAUGES = {
    "utilization": m.GPU_UTILIZATION,
    "memory_used_bytes": m.GPU_MEMORY_USED,
    "memory_total_bytes": m.GPU_MEMORY_TOTAL,
    "power_watts": m.GPU_POWER,
    "temperature_celsius": m.GPU_TEMPERATURE,
    "clock_ratio": m.GPU_CLOCK,
}
_STEP_COUNTERS = {
    "skipped": (m.SKIPPED, None),
    "samples": (m.SAMPLES, m.SAMPLE_RATE),
    "tokens": (m.TOKENS, m.TOKEN_RATE),
    "padding": (m.PADDING, None),
}
_STEP_GAUGES: dict[str, tuple[Any, ...]] = {  # with their labels
    "step": (m.GLOBAL_STEP,),
    "epochs": (m.EPOCHS,),
    "loss": (m.LOSS, "loss"),
    "learning_rate": (m.LEARNING_RATE,),
    "grad_norm": (m.GRAD_NORM,),
    "mfu": (m.MFU,),
}
_MOST_NAMES = 64  # users choose the names of losses and metrics, and each is a series

_Series = tuple[Metric, tuple[str, ...]]


class Measurements:
    def __init__(self, core_only: bool = False, clock: Callable[[], float] = time.time) -> None:
        self._core_only, self._clock = core_only, clock
        self._moved: dict[_Series, float] = defaultdict(float)
        self._values: dict[_Series, float] = defaultdict(float)
        self._observations: list[Point] = []
        self._totals: dict[Metric, float] = defaultdict(float)
        self._names: set[str] = set()
        self._ended = False
        for code in m.ALERTED:
            self._add(m.FINDINGS, 0, code, CATALOG[code].severity)

    def points(self, events: Iterable[Event]) -> list[Point]:
        steps, final_epochs = [], None
        for event in events:
            if isinstance(event, Interval):
                self._interval(event)
                if event.kind == "step":
                    steps.append(event)
            elif isinstance(event, Reading):
                self._reading(event)
            elif isinstance(event, Finding):
                self._add(m.FINDINGS, 1, event.code, event.severity)
            elif isinstance(event, Plan):
                self._set(m.PLANNED_STEPS, event.last_step)
                self._add(m.STEPS, 0)
                self._add(m.WALL_SECONDS, 0)
            elif isinstance(event, Move):
                self._move(event)
            elif isinstance(event, Placement):
                self._placement(event)
            elif isinstance(event, PipelineCall):
                self._call(event)
            elif isinstance(event, RunEnd):
                self._set(m.STALLED, 0)
                self._set(m.RUNNING, 0)
                self._ended, final_epochs = True, event.epochs
        if not self._ended:  # each time, since a run of the same name may have ended inside this one
            self._set(m.RUNNING, 1)
        self._set(m.HEARTBEAT, self._clock())
        if steps:
            self._steps(steps)
        self._set(m.EPOCHS, final_epochs)
        points = [Point(*series, value) for series, value in self._values.items()] + self._observations
        self._values.clear()
        self._observations = []
        return [point for point in points if point.metric in m.CORE] if self._core_only else points

    def _interval(self, interval: Interval) -> None:
        self._add(m.WALL_SECONDS, interval.duration)
        for phase, seconds in interval.seconds.items():
            self._values[m.PHASE_SECONDS, (phase,)] += seconds
        if interval.traffic:
            self._traffic(interval.traffic)
        if interval.waited:
            self._add(m.WAIT_SECONDS, sum(interval.waited.values()))
        for total in interval.gc:
            self._add(m.GC_CYCLES, total.cycles, str(total.generation), total.phase)
            self._add(m.GC_COLLECTED, total.collected, str(total.generation))
        for pause in interval.pauses:
            self._observations.append(Point(m.GC_PAUSE, (str(pause.generation),), pause.seconds))
        if memory := interval.memory:
            self._set(m.ALLOCATED, memory.allocated)
            self._set(m.RESERVED, memory.reserved)
            self._set(m.PEAK, memory.peak)
            self._set(m.CAPACITY, memory.capacity)
            self._reach(m.RETRIES, memory.retries)
            self._reach(m.OOMS, memory.ooms)
        if interval.logged:
            for name, value in interval.logged.items():  # a run bounds these names itself
                self._set(m.LOGGED, value, name)
        if interval.spans:
            for name, seconds in interval.spans.items():
                self._add(m.SPAN_SECONDS, seconds, name)
        if interval.kind == "save":
            self._add(m.CHECKPOINTS, 1)
            self._set(m.CHECKPOINT_DURATION, interval.duration)
        elif interval.kind in ("evaluate", "predict"):
            self._add(m.EVALUATIONS, 1)
            self._set(m.EVALUATION_DURATION, interval.duration)
            self._named(m.EVALUATION_METRIC, interval.values)

    def _steps(self, steps: list[Interval]) -> None:
        durations = [step.duration for step in steps]
        self._observations += [Point(m.STEP_DURATION, (), d, s.trace_id) for d, s in zip(durations, steps, strict=True)]
        self._add(m.STEPS, len(steps))
        for name, (counter, rate) in _STEP_COUNTERS.items():
            if counts := [count for count in map(attrgetter(name), steps) if count is not None]:
                self._add(counter, sum(counts))
                if rate and any(durations):
                    self._set(rate, sum(counts) / sum(durations))
        for name, (gauge, *labels) in _STEP_GAUGES.items():
            self._set(gauge, next((v for v in map(attrgetter(name), reversed(steps)) if v is not None), None), *labels)
        for step in steps:
            if step.values:
                self._named(m.LOSS, step.values)

    def _move(self, move: Move) -> None:
        self._add(m.MOVES, 1, move.kind, move.outcome)
        for gauge, amount in ((m.MOVE_SECONDS, move.seconds), (m.MOVE_BYTES, move.bytes)):
            if amount is not None:
                self._moved[gauge, (move.kind,)] += amount
                self._set(gauge, self._moved[gauge, (move.kind,)], move.kind)

    def _placement(self, placement: Placement) -> None:
        elsewhere = {place: placement.places.get(place, 0) for place in ("host", "disk", "meta")}
        for place, amount in (elsewhere | {"device": sum(placement.places.values()) - sum(elsewhere.values())}).items():
            self._set(m.PARAMETER_BYTES, amount, place)

    def _call(self, call: PipelineCall) -> None:
        self._add(m.PIPELINE_CALLS, 1, call.outcome)
        self._add(m.DENOISING_STEPS, call.steps)
        self._set(m.PIPELINE_DURATION, call.seconds)
        self._traffic(call.traffic)
        for name, use in call.components.items():
            self._add(m.COMPONENT_SECONDS, use.seconds, name)
            self._set(m.COMPONENT_PEAK, use.peak, name)

    def _traffic(self, traffic: Sequence[Traffic]) -> None:
        for via, direction, _, moved, seconds in traffic:
            self._add(m.TRANSFER_BYTES, moved, via, direction)
            self._add(m.TRANSFER_SECONDS, seconds, via, direction)

    def _reading(self, reading: Reading) -> None:
        self._reach(m.DROPPED, reading.dropped)
        self._set(m.STALLED, reading.stalled)
        if reading.host:
            self._set(m.HOST_RSS, reading.host.rss)
            self._set(m.HOST_USED, reading.host.used)
            self._set(m.HOST_LIMIT, reading.host.limit)
        for name, metric in _GPU_GAUGES.items():
            self._set(metric, reading.gpu.get(name))
        self._reach(m.GPU_ENERGY, reading.gpu.get("energy_joules"))
        for reason, active in reading.throttled.items():
            self._set(m.GPU_THROTTLED, active, reason)

    def _named(self, metric: Metric, values: dict[str, float]) -> None:
        for name, value in values.items():
            if name in self._names or len(self._names) < _MOST_NAMES:
                self._names.add(name)
                self._set(metric, value, name)

    def _set(self, gauge: Metric, value: float | None, *labels: str) -> None:
        if value is not None:
            self._values[gauge, labels] = float(value)

    def _add(self, counter: Metric, amount: float | None, *labels: str) -> None:
        if amount is not None:
            self._values[counter, labels] += amount

    def _reach(self, counter: Metric, total: float | None) -> None:
        """For a source that reports its own running total."""
        if total is not None:
            self._add(counter, max(total - self._totals[counter], 0))
            self._totals[counter] = total
