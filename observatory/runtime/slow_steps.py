"""Names what held an unusually slow step. The run's thread samples the stack, and only while a step is overdue."""

import contextlib
import math
import statistics
import sys
import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter

from observatory.compat.slow_modules import COMPILING, IMPORTING
from observatory.core.events import Event, Interval
from observatory.core.findings import Finding, FirstTime, finding
from observatory.core.own_code import Place, innermost_own
from observatory.core.text import duration
from observatory.probes.timeline import Timeline

_LEAST_SLOW, _TIMES_USUAL, _TIMES_HIGH = 1.0, 5, 2  # seconds; the median; the 90th percentile
_OVERDUE = 0.25  # of that limit
_LEAST_STEPS, _MOST_STEPS = 10, 64  # that tell what is usual
_PAUSE, _LEAST_SAMPLES, _MOST_SAMPLES, _MAJORITY = 0.05, 3, 100, 0.5
_MOST_FINDINGS, _MOST_FRAMES = 10, 30
_OWN_PHASES = ("evaluate", "save", "recovery", "gc")
# Work that is slow now and then in any healthy run, also where the script does it within a step.
_EXPECTED_MODULES = (
    *COMPILING,
    *IMPORTING,
    "torch.profiler",
    "torch.serialization",
    "safetensors",
    "torch.distributed.checkpoint",
)
_EXPECTED_FUNCTIONS = frozenset(("save_pretrained", "save_model", "evaluate", "predict", "validate", "log_validation"))


@dataclass
class _Samples:
    """Of one interval."""

    began: float
    ready: float  # the thread's time without a CPU, at the first sample
    count: int = 0
    starved: float = 0.0  # the share of the time since then
    holders: Counter[tuple[str, str]] = field(default_factory=Counter)
    stacks: dict[tuple[str, str], list[Place]] = field(default_factory=dict)


class SlowSteps:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._thread = timeline, threading.current_thread()
        self.is_expected: Callable[[], bool] = lambda: False  # whether the loop is at something slow, as between epochs
        self._recent: deque[tuple[float, int]] = deque(maxlen=_MOST_STEPS)  # seconds and tokens
        self._samples: dict[float, _Samples] = {}  # by the start of the interval
        self._first_time = FirstTime()

    def sample(self, is_stalled: bool) -> float | None:
        """Returns how soon it wants to be called again."""
        timeline, now = self._timeline, perf_counter()
        start = timeline.marks[0].time
        if len(self._recent) < _LEAST_STEPS or len(self._first_time) >= _MOST_FINDINGS:
            return None
        if now - start < _OVERDUE * _LEAST_SLOW or now - start < _OVERDUE * (limit := self._limit()):
            return None
        if is_stalled:  # which has its own finding, with all stacks
            self._samples.clear()
            return None
        if timeline.phase in _OWN_PHASES or self.is_expected():
            return None
        if (key := start - timeline.origin) not in self._samples:
            self._samples = dict(list(self._samples.items())[-3:]) | {key: _Samples(now, self._time_without_cpu())}
        if (samples := self._samples[key]).count >= _MOST_SAMPLES:
            return None
        stack = self._stack()
        if timeline.marks[0].time == start:
            self._add(samples, stack, now)
        return max(_PAUSE, limit / 50, (now - start) / 20)

    def detect(self, step: Event) -> Finding | None:
        if not isinstance(step, Interval) or step.kind != "step":
            return None
        samples = self._samples.pop(step.start, None) if self._samples else None
        found = samples and self._judge(step, samples)
        self._recent.append((step.duration, step.tokens or step.samples or 0))
        return found or None

    def _limit(self) -> float:
        seconds = sorted(seconds for seconds, _ in self._recent)
        high = seconds[math.ceil(0.9 * len(seconds)) - 1]
        return max(_LEAST_SLOW, _TIMES_USUAL * statistics.median(seconds), _TIMES_HIGH * high)

    def _stack(self) -> list[Place]:
        """The innermost first, without our own hooks. Empty for work that is expected to be slow."""
        frame = sys._current_frames().get(self._thread.ident or 0)
        frames = list(traceback.walk_stack(frame)) if frame else []
        modules = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
        places = [place for entry in frames if (place := Place.of(*entry)).package != "observatory"]
        is_expected = any(module.startswith(_EXPECTED_MODULES) for module in modules)
        return [] if is_expected or any(place.function in _EXPECTED_FUNCTIONS for place in places) else places

    def _add(self, samples: _Samples, stack: list[Place], now: float) -> None:
        samples.count += 1
        if now > samples.began:
            samples.starved = (self._time_without_cpu() - samples.ready) / (now - samples.began)
        # With no line of the script's on it, as in an idle notebook, nothing is being held.
        if own := innermost_own(stack):
            samples.holders[holder := (own.path, own.function)] += 1
            samples.stacks[holder] = stack

    def _judge(self, step: Interval, samples: _Samples) -> Finding | None:
        if not samples.holders:
            return None
        usual, size = (statistics.median(column) for column in zip(*self._recent, strict=True))
        larger = max((step.tokens or step.samples or 0) / size, 1) if size else 1
        excused = sum(step.seconds.get(phase, 0) for phase in _OWN_PHASES) + sum(step.waited.values())
        held = (step.duration - excused) * (1 - samples.starved)
        [(holder, hits)] = samples.holders.most_common(1)
        is_slow = held >= max(self._limit(), _TIMES_USUAL * usual * larger**2)  # attention is quadratic
        if not (is_slow and hits >= _LEAST_SAMPLES and hits > _MAJORITY * samples.count and self._first_time(holder)):
            return None
        own = innermost_own(stack := samples.stacks[holder]) or stack[0]
        within = "" if own is stack[0] else f", which had called {stack[0]}"
        return finding(
            "slow-step",
            step.step,
            f"The step took {duration(step.duration)}, where the usual one takes {duration(usual)}. "
            f"{hits} of {samples.count} samples of the stack were at {own}{within}.",
            "Nothing was changed.",
            function=own.function,
            line=f"{Path(own.path).name}:{own.line}",
            phase=max(step.seconds, key=step.seconds.__getitem__),
            seconds=step.duration,
            usual_seconds=usual,
            stacks={self._thread.name: [str(place) for place in stack[:_MOST_FRAMES]]},
        )

    def _time_without_cpu(self) -> float:
        """How long Linux has kept the training thread waiting while it could run, as on a busy host."""
        with contextlib.suppress(OSError, ValueError, IndexError):
            return int(Path(f"/proc/self/task/{self._thread.native_id}/schedstat").read_text().split()[1]) / 1e9
        return 0.0
