"""Folds the events of one rank, in constant memory but for the findings."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from observatory.core.events import (
    PHASES,
    ComponentUse,
    Event,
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
from observatory.core.findings import Finding
from observatory.detectors.history import History

TRAINING_PHASES = ("forward", "backward", "optimizer")
_MOST_MOVES = 200
_MOST_READINGS = 512
# A GPU at full load meets its power cap as a matter of course.
_NORMAL_CLOCK = 0.6


@dataclass
class Steady:
    """The steps after the first, which also pays for warming up."""

    steps: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    waited: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))

    def own(self, phase: str) -> float:
        return self.seconds[phase] - self.waited[phase]


@dataclass
class Throttling:
    reasons: set[str] = field(default_factory=set)  # all that were seen
    readings: int = 0  # those at which it was not normal
    seconds: float = 0.0
    seconds_lost: float = 0.0


class RankTotals:
    def __init__(self, info: RunInfo, kept_through: int | None = None) -> None:
        """`kept_through` is the step from which a later run resumed."""
        self.info, self.kept_through = info, kept_through
        self.status = "running"
        self.error: str | None = None
        self.crash: str | None = None  # in native code, which leaves the record without an end
        self.phase: str | None = None
        self.stalled = False
        self.wall = self.step_seconds = self.kept_seconds = self.flops_share = self.longest_save = 0.0
        self.skipped = self.dropped = self.redone = self.denoising_steps = 0
        self.startup: float | None = None  # when its first step began
        self.kept_until = 0.0  # when the last work that was not redone ended
        self.intervals: Counter[str] = Counter()
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.steady, self.history, self.throttling = Steady(), History(), Throttling()
        self.counts: dict[str, int] = {}
        self.epochs: float | None = None
        self.plan: Plan | None = None
        self.first_step: int | None = None  # by the plan, or else the first that was taken
        self.last_step: Interval | None = None
        self.evaluation: dict[str, float] = {}
        self.logged: dict[str, float] = {}
        self.spans: dict[str, float] = {}
        self.gc: dict[tuple[int, str], list[float]] = defaultdict(lambda: [0, 0.0, 0])
        self.traffic: dict[tuple[str, str], Traffic] = {}
        self.components: dict[str, ComponentUse] = {}
        self.call_seconds = 0.0
        self.moves: deque[Move] = deque(maxlen=_MOST_MOVES)
        self.placement: Placement | None = None
        self.device: dict[str, int] = {}
        self.host: HostMemory | None = None
        self.host_history: list[tuple[float, int]] = []
        self.peak_rss = 0
        self.gpu: dict[str, float] = {}
        self.findings: list[Finding] = []
        self._read_at = 0.0

    def add(self, event: Event) -> None:
        if isinstance(event, Interval):
            self._interval(event)
        elif isinstance(event, Finding):
            self.findings.append(event)
        elif isinstance(event, Plan):
            self.plan, self.first_step = event, event.first_step
        elif isinstance(event, Reading):
            self._reading(event)
        elif isinstance(event, Move):
            self.moves.append(event)
        elif isinstance(event, Placement):
            self.placement = event
        elif isinstance(event, PipelineCall):
            self._call(event)
        elif isinstance(event, RunEnd):
            self.status, self.error, self.wall, self.phase = event.status, event.error, event.at, event.phase
            self.epochs = self.epochs if event.epochs is None else event.epochs

    def _interval(self, interval: Interval) -> None:
        self.intervals[interval.kind] += interval.count
        self.wall = max(self.wall, interval.start + interval.duration)
        for phase, seconds in interval.seconds.items():
            self.seconds[phase] += seconds
        if "save" in interval.seconds:
            self.longest_save = max(self.longest_save, interval.seconds["save"] / interval.count)
        for generation, phase, cycles, seconds, collected in interval.gc:
            totals = self.gc[generation, phase]
            totals[:] = totals[0] + cycles, totals[1] + seconds, totals[2] + collected
        if interval.traffic:
            self._traffic(interval.traffic)
        if interval.memory:
            self.device = {name: value for name, value in interval.memory._asdict().items() if value is not None}
        self.logged |= interval.logged
        for name, seconds in interval.spans.items():
            self.spans[name] = self.spans.get(name, 0.0) + seconds
        if self.kept_through is None or interval.step <= self.kept_through:
            self.kept_until = self.wall
        if interval.kind in ("evaluate", "predict"):
            self.evaluation |= interval.values
        # In a training run only what was trained on counts.
        if interval.kind == ("step" if self.info.kind == "train" else self.info.kind):
            for name in ("samples", "tokens", "padding"):
                if (count := getattr(interval, name)) is not None:
                    self.counts[name] = self.counts.get(name, 0) + count
        if interval.kind == "step":
            self._step(interval)

    def _step(self, step: Interval) -> None:
        if self.last_step:
            self.steady.steps += step.count
            for phase, seconds in step.seconds.items():
                self.steady.seconds[phase] += seconds
            for phase, seconds in step.waited.items():
                self.steady.waited[phase] += seconds
        else:
            self.startup, self.first_step = step.start, self.first_step or step.step - step.count + 1
        self.history.add(step)
        self.last_step = step
        self.step_seconds += step.duration
        self.flops_share += (step.mfu or 0) * step.duration
        self.skipped += step.skipped
        self.epochs = self.epochs if step.epochs is None else step.epochs
        if self.kept_through is not None and step.step > self.kept_through:
            self.redone += step.count
        elif not step.skipped:
            for phase in TRAINING_PHASES:
                self.kept_seconds += step.seconds.get(phase, 0) - step.waited.get(phase, 0)

    def _reading(self, reading: Reading) -> None:
        elapsed, self._read_at = reading.at - self._read_at, reading.at
        self.gpu |= reading.gpu
        self.dropped, self.phase, self.stalled = reading.dropped, reading.phase, reading.stalled
        if reading.host:
            self.host, self.peak_rss = reading.host, max(self.peak_rss, reading.host.rss)
            self._remember_host(reading.at, reading.host.used)
        reasons, clock = (
            {reason for reason, active in reading.throttled.items() if active},
            reading.gpu.get("clock_ratio"),
        )
        self.throttling.reasons |= reasons
        if reasons - {"power"} or (reasons and clock is not None and clock < _NORMAL_CLOCK):
            self.throttling.readings += 1
            self.throttling.seconds += elapsed
            self.throttling.seconds_lost += 0 if clock is None else elapsed * max(1 - clock, 0)

    def _remember_host(self, at: float, used: int) -> None:
        """Evenly over the run, with the highest of the readings that are left out."""
        history = self.host_history
        if len(history) > 1 and at - history[-2][0] < at / _MOST_READINGS:
            used = max(used, history.pop()[1])
        history.append((at, used))
        if len(history) >= 2 * _MOST_READINGS:
            history[:] = [(b[0], max(a[1], b[1])) for a, b in zip(history[::2], history[1::2], strict=True)]

    def _call(self, call: PipelineCall) -> None:
        self.intervals["call"] += 1
        self.denoising_steps += call.steps
        self.call_seconds += call.seconds
        self._traffic(call.traffic)
        for name, use in call.components.items():
            before = self.components.get(name, ComponentUse(0, 0.0, None))
            peak = max(before.peak or 0, use.peak or 0) or None
            self.components[name] = ComponentUse(before.calls + use.calls, before.seconds + use.seconds, peak)

    def _traffic(self, traffic: Sequence[Traffic]) -> None:
        for via, direction, transfers, moved, seconds in traffic:
            _, _, count, total, time = self.traffic.get((via, direction), ("", "", 0, 0, 0.0))
            self.traffic[via, direction] = Traffic(via, direction, count + transfers, total + moved, time + seconds)
