"""Where a run loses time. Each finding has `seconds_lost`, by which they are ranked.

A share alone would name something in every toy job, so the loss must also be notable in seconds, in all and each time.
"""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from observatory.core.events import Event, Reading, RunEnd
from observatory.core.findings import Finding, FirstTime, finding
from observatory.core.text import counted, duration, size
from observatory.detectors.history import StepBucket
from observatory.detectors.notable import LEAST_PER_STEP, LEAST_SECONDS, LEAST_STEPS
from observatory.detectors.straggler import find_straggler
from observatory.detectors.totals import RankTotals

# Each phase with its code, its least share of the steps' time, and what to call it.
_PHASES = {
    "data": ("input-bound", 0.25, "Waiting for batches"),
    "log": ("slow-logging", 0.2, "Logging"),
    "gc": ("gc-bound", 0.1, "Garbage collection"),
    "recovery": ("replay-bound", 0.2, "Out-of-memory retries and reclaiming memory"),
}
CODES = frozenset(
    {"slow-checkpointing", "offload-bound", "slowdown", "gpu-throttled", "padding-heavy", "straggler"}
    | {code for code, _, _ in _PHASES.values()}
)
_LEAST_PER_CHECKPOINT = 0.05
_GC_OUTLIERS = 3
_WINDOW = 7
_DIAGNOSE_EVERY = 60.0


class BottleneckDetector:
    """Diagnoses a live run once a minute and at its end, and reports each code once."""

    def __init__(self, totals: RankTotals) -> None:
        self._totals, self._due, self._is_new = totals, _DIAGNOSE_EVERY, FirstTime()

    def detect(self, event: Event) -> list[Finding]:
        if not (isinstance(event, RunEnd) or (isinstance(event, Reading) and event.at >= self._due)):
            return []
        self._due = event.at + _DIAGNOSE_EVERY
        return [found for found in diagnose([self._totals]) if self._is_new(found.code)]


def diagnose(ranks: Sequence[RankTotals]) -> list[Finding]:
    """Only the straggler check compares ranks. The others look at the lowest rank."""
    first, straggler = ranks[0], find_straggler(ranks)
    rules = (_phases, _checkpoints, _offload, _slowdown, _throttling, _padding)
    found = [each for rule in rules for each in rule(first)]
    if straggler and straggler.evidence["rank"] == first.info.rank:
        found = [each for each in found if each.evidence.get("phase") != straggler.evidence["phase"]]
    found += [straggler] if straggler else []
    return sorted(found, key=lambda each: -each.evidence.get("seconds_lost", 0))


def _bottleneck(code: str, message: str, lost: float | None, step: int | None = None, **evidence: Any) -> Finding:
    return finding(code, step, message, "Nothing was changed.", seconds_lost=lost, **evidence)


def _is_notable(lost: float, steps: int) -> bool:
    return steps >= LEAST_STEPS and lost >= max(LEAST_SECONDS, LEAST_PER_STEP * steps)


def _phases(rank: RankTotals) -> Iterator[Finding]:
    steady = rank.steady
    total = sum(steady.seconds.values())
    for phase, (code, least_share, doing) in _PHASES.items():
        lost = steady.own(phase)
        recurring = _recurring_gc(rank) if phase == "gc" else lost
        if _is_notable(recurring, steady.steps) and recurring >= least_share * total:
            message = f"{doing} took {duration(lost / steady.steps)} a step, {lost / total:.0%} of the steps' time."
            yield _bottleneck(code, message, lost, phase=phase, share=lost / total)


def _recurring_gc(rank: RankTotals) -> float:
    """Any run has a few full collections, and a busy machine makes them long. Their steps count as average ones."""
    buckets = sorted(rank.history.buckets[1:], key=lambda bucket: bucket.seconds.get("gc", 0))[:-_GC_OUTLIERS]
    seconds, steps = sum(s.seconds.get("gc", 0) for s in buckets), sum(s.steps for s in buckets)
    return min(seconds / steps * rank.steady.steps, rank.steady.own("gc")) if steps else 0.0


def _checkpoints(rank: RankTotals) -> Iterator[Finding]:
    """The longest counts as an average one, since the first may import libraries or open a connection."""
    saves, lost = rank.intervals["save"], rank.seconds["save"]
    recurring = (lost - rank.longest_save) * saves / (saves - 1) if saves > 1 else 0.0
    if recurring >= max(LEAST_SECONDS, _LEAST_PER_CHECKPOINT * saves, 0.2 * rank.wall):
        share = lost / max(rank.wall, lost)
        message = f"{counted(saves, 'checkpoint')} took {duration(lost / saves)} each, {share:.0%} of the wall time."
        yield _bottleneck("slow-checkpointing", message, lost, phase="save", share=share, checkpoints=saves)


def _offload(rank: RankTotals) -> Iterator[Finding]:
    traffic = rank.traffic.values()
    lost, moved = sum(way.seconds for way in traffic), sum(way.bytes for way in traffic)
    working = max(rank.step_seconds + rank.seconds["evaluate"], rank.call_seconds)
    if working and lost >= max(LEAST_SECONDS, 0.2 * working):
        ways = ", ".join(dict.fromkeys(way.via for way in traffic))
        message = f"Offload ({ways}) moved {size(moved)} in {duration(lost)}, {lost / working:.0%} of the working time."
        yield _bottleneck("offload-bound", message, lost, share=lost / working, bytes=moved)


def _slowdown(rank: RankTotals) -> Iterator[Finding]:
    """Compares a rolling median with the first steps. Steps that are slower because of larger batches do not count."""
    buckets = rank.history.buckets[1:]
    if len(buckets) < 2 * _WINDOW or any(found.code == "remedy-cost" for found in rank.findings):
        return
    early = buckets[: max(_WINDOW, len(buckets) // 10)]
    usual = statistics.median(map(_pace, early))
    usual_positions = statistics.median(bucket.positions / bucket.steps for bucket in early)

    def ratio(bucket: StepBucket) -> float:
        work = bucket.positions / bucket.steps / usual_positions if usual_positions else 1
        return _pace(bucket) / max(usual * max(work, 1), 1e-9)

    ratios, half = list(map(ratio, buckets)), _WINDOW // 2
    lasting = [statistics.median(ratios[max(i - half, 0) : i + half + 1]) for i in range(len(ratios))]
    slow = [(s, min(r, median)) for s, r, median in zip(buckets, ratios, lasting, strict=True) if min(r, median) >= 1.3]
    steps, lost = sum(s.steps for s, _ in slow), sum(_pace(s) * s.steps * (1 - 1 / r) for s, r in slow)
    if not (len(slow) > half and _is_notable(lost / 2, steps) and lost >= 0.1 * rank.step_seconds):
        return
    factor = statistics.median(r for _, r in slow)
    first = next(s for s, r in slow if r >= (1 + factor) / 2)
    start = first.last_step - first.steps + 1
    steps = sum(s.steps for s, _ in slow if s.last_step >= start)
    growth = {p: _pace_of(p, [s for s, _ in slow]) - _pace_of(p, early) for p in rank.seconds if p != "recovery"}
    phase = max(growth, key=growth.__getitem__)
    message = (
        f"From step {start}, {counted(steps, 'step')} took {factor:.1f} times the {duration(usual)} of the first ones. "
        f"Most of that is in the phase {phase}."
    )
    yield _bottleneck(
        "slowdown", message, lost, start, severity=None if factor >= 2 else "info", factor=factor, grew_in=phase
    )


def _pace(bucket: StepBucket) -> float:
    return (sum(bucket.seconds.values()) - bucket.seconds.get("recovery", 0)) / bucket.steps


def _pace_of(phase: str, buckets: list[StepBucket]) -> float:
    return statistics.median(bucket.seconds.get(phase, 0) / bucket.steps for bucket in buckets)


def _throttling(rank: RankTotals) -> Iterator[Finding]:
    throttling = rank.throttling
    if throttling.readings >= 2 and throttling.seconds >= max(LEAST_SECONDS, 0.2 * rank.wall):
        reasons, share = sorted(throttling.reasons), throttling.seconds / max(rank.wall, throttling.seconds)
        message = f"The GPU was throttled ({', '.join(reasons)}) for {share:.0%} of the wall time."
        clock = rank.gpu.get("clock_ratio")
        yield _bottleneck("gpu-throttled", message, throttling.seconds_lost or None, reasons=reasons, clock_ratio=clock)


def _padding(rank: RankTotals) -> Iterator[Finding]:
    padding, tokens = rank.counts.get("padding", 0), rank.counts.get("tokens", 0)
    share = padding / max(padding + tokens, 1)
    lost = share * (rank.steady.own("forward") + rank.steady.own("backward"))
    if share >= 0.5 and _is_notable(lost, rank.steady.steps):
        message = f"{share:.0%} of the positions were padding: {padding:,}, beside {tokens:,} tokens."
        yield _bottleneck("padding-heavy", message, lost, share=share)
