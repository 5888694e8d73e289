"""Folds the events of a run into its summary, in constant memory but for the findings."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from observatory.core.events import PHASES, Event, HostMemory, Interval, Plan, Reading, RunEnd, RunInfo
from observatory.core.findings import SEVERITIES, Finding
from observatory.core.text import counted

Summary = dict[str, Any]


class RankTotals:
    def __init__(self, info: RunInfo) -> None:
        self.info = info
        self.status = "running"
        self.error: str | None = None
        self.wall = 0.0
        self.step_seconds = 0.0
        self.flops_share = 0.0
        self.skipped = 0
        self.dropped = 0
        self.intervals: Counter[str] = Counter()
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.counts: dict[str, int] = {}
        self.epochs: float | None = None
        self.plan: Plan | None = None
        self.last_step: Interval | None = None
        self.evaluation: dict[str, float] = {}
        self.gc: dict[tuple[int, str], list[float]] = defaultdict(lambda: [0, 0.0, 0])
        self.device: dict[str, int] = {}
        self.host: HostMemory | None = None
        self.peak_rss = 0
        self.gpu: dict[str, float] = {}
        self.throttled: set[str] = set()
        self.findings: list[Finding] = []

    def add(self, event: Event) -> None:
        if isinstance(event, Interval):
            self._interval(event)
        elif isinstance(event, Finding):
            self.findings.append(event)
        elif isinstance(event, Plan):
            self.plan = event
        elif isinstance(event, Reading):
            self.host = event.host or self.host
            self.peak_rss = max(self.peak_rss, event.host.rss if event.host else 0)
            self.gpu |= event.gpu
            self.throttled |= {reason for reason, active in event.throttled.items() if active}
            self.dropped = event.dropped
        elif isinstance(event, RunEnd):
            self.status, self.error, self.wall = event.status, event.error, event.at
            self.epochs = self.epochs if event.epochs is None else event.epochs

    def _interval(self, interval: Interval) -> None:
        duration = interval.duration
        self.intervals[interval.kind] += 1
        self.wall = max(self.wall, interval.start + duration)
        for phase, seconds in interval.seconds.items():
            self.seconds[phase] += seconds
        for generation, phase, cycles, seconds, collected in interval.gc:
            totals = self.gc[generation, phase]
            totals[:] = totals[0] + cycles, totals[1] + seconds, totals[2] + collected
        if interval.memory:
            self.device = {name: value for name, value in interval.memory._asdict().items() if value is not None}
        if interval.kind in ("evaluate", "predict"):
            self.evaluation |= interval.values
        # In a training run only what was trained on counts.
        if interval.kind == ("step" if self.info.kind == "train" else self.info.kind):
            for name, count in (("samples", interval.samples), ("tokens", interval.tokens)):
                if count is not None:
                    self.counts[name] = self.counts.get(name, 0) + count
        if interval.kind == "step":
            self.last_step = interval
            self.step_seconds += duration
            self.flops_share += (interval.mfu or 0) * duration
            self.skipped += interval.skipped
            self.epochs = self.epochs if interval.epochs is None else interval.epochs


def summarize(ranks: Sequence[RankTotals]) -> Summary:
    """Counts are summed over the ranks. Times, losses and memory are those of the lowest rank."""
    first, last = ranks[0], ranks[0].last_step
    statuses = {rank.status for rank in ranks}
    samples, tokens = (_total(rank.counts.get(name) for rank in ranks) for name in ("samples", "tokens"))
    summary: Summary = {
        "run": first.info.id,
        "name": first.info.name,
        "kind": first.info.kind,
        "mode": first.info.mode,
        "started": first.info.started,
        "device": first.info.device,
        "versions": first.info.versions,
        "world_size": first.info.world_size,
        "ranks": [rank.info.rank for rank in ranks],
        "status": next((status for status in ("failed", "killed", "running") if status in statuses), "finished"),
        "error": next((rank.error for rank in ranks if rank.error), None),
        "steps": max(rank.intervals["step"] for rank in ranks),
        "skipped_steps": first.skipped,
        "global_step": last and last.step,
        "planned_steps": first.plan and first.plan.last_step,
        "samples": samples,
        "tokens": tokens,
        "epochs": first.epochs,
        "wall_seconds": first.wall,
        "seconds": first.seconds,
        "samples_per_second": _rate(samples, first.step_seconds),
        "tokens_per_second": _rate(tokens, first.step_seconds),
        "mfu": _rate(first.flops_share or None, first.step_seconds),
        "loss": last and last.loss,
        "losses": last.values if last else {},
        "learning_rate": last and last.learning_rate,
        "grad_norm": last and last.grad_norm,
        "evaluations": first.intervals["evaluate"] + first.intervals["predict"],
        "evaluation": first.evaluation,
        "checkpoints": first.intervals["save"],
        "gc": [
            {"generation": generation, "phase": phase, "cycles": cycles, "seconds": seconds, "collected": collected}
            for (generation, phase), (cycles, seconds, collected) in sorted(first.gc.items())
        ],
        "device_memory": first.device or None,
        "host_memory": first.host and first.host._asdict() | {"peak_rss": first.peak_rss},
        "gpu": first.gpu | {"throttled": sorted(first.throttled)} if first.gpu else None,
        "dropped_events": sum(rank.dropped for rank in ranks),
        "findings": _merged_findings(ranks),
    }
    return {"verdict": _verdict(summary)} | summary


def _total(counts: Iterable[int | None]) -> int | None:
    measured = [count for count in counts if count is not None]
    return sum(measured) if measured else None


def _rate(amount: float | None, seconds: float) -> float | None:
    return amount / seconds if amount is not None and seconds else None


def _merged_findings(ranks: Sequence[RankTotals]) -> list[dict[str, Any]]:
    merged: dict[tuple[object, ...], dict[str, Any]] = {}
    for rank in ranks:
        for found in rank.findings:
            entry = merged.setdefault((found.code, found.step, found.message), asdict(found) | {"ranks": []})
            if rank.info.rank not in entry["ranks"][-1:]:
                entry["ranks"].append(rank.info.rank)
    return sorted(merged.values(), key=lambda entry: entry["step"] or 0)


def _verdict(summary: Summary) -> str:
    after = f"after step {summary['global_step']}" if summary["steps"] else "before its first step"
    after = after if summary["kind"] == "train" else f"in {summary['kind']}()"
    outcome = {
        "finished": "Finished",
        "running": "Running",
        "failed": f"Failed {after} ({summary['error']})",
        "killed": f"Killed {after}",
    }[summary["status"]]
    parts = []
    for severity in reversed(SEVERITIES[1:]):
        if codes := [found["code"] for found in summary["findings"] if found["severity"] == severity]:
            parts.append(f"{counted(len(codes), severity)} ({', '.join(dict.fromkeys(codes))})")
    if parts:
        return f"{outcome}, with {' and '.join(parts)}."
    return f"{outcome}, healthy." if summary["status"] in ("finished", "running") else f"{outcome}."
