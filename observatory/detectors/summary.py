"""The summary of a run, from the totals of its ranks."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from observatory.core.events import Placement
from observatory.core.findings import Finding
from observatory.detectors import bottlenecks, coverage
from observatory.detectors.totals import RankTotals
from observatory.detectors.verdict import likely_cause, verdict

Summary = dict[str, Any]


def summarize(ranks: Sequence[RankTotals], earlier: Sequence[RankTotals] = (), damaged_lines: int = 0) -> Summary:
    """Counts are summed over the ranks. Times, losses and memory are those of the lowest rank.

    `earlier` are the runs that this one resumed, the oldest first.
    """
    first, last = ranks[0], ranks[0].last_step
    samples, tokens = (_total(rank.counts.get(name) for rank in ranks) for name in ("samples", "tokens"))
    findings, death = _merged_findings(ranks), likely_cause(ranks)
    costly = [found for found in findings if found["code"] in bottlenecks.CODES and found["severity"] != "info"]
    costly.sort(key=lambda found: -found["evidence"].get("seconds_lost", 0))
    summary: Summary = {
        "run": first.info.id,
        "name": first.info.name,
        "kind": first.info.kind,
        "mode": first.info.mode,
        "started": first.info.started,
        "device": first.info.device,
        "versions": first.info.versions,
        "arguments": first.info.arguments,
        "world_size": first.info.world_size,
        "ranks": [rank.info.rank for rank in ranks],
        "status": _status(ranks, death),
        "death": death,
        "stalled": any(rank.stalled and rank.status == "running" for rank in ranks),
        "error": next((rank.error for rank in ranks if rank.error), None),
        "steps": first.denoising_steps if first.info.kind == "pipeline" else max(r.intervals["step"] for r in ranks),
        "skipped_steps": first.skipped,
        "global_step": last and last.step,
        "planned_steps": first.plan and first.plan.last_step,
        "samples": samples,
        "tokens": tokens,
        "padding": _total(rank.counts.get("padding") for rank in ranks),
        "epochs": first.epochs,
        "wall_seconds": first.wall,
        "seconds": first.seconds,
        "time_lost": {f["code"]: f["evidence"]["seconds_lost"] for f in costly if "seconds_lost" in f["evidence"]},
        "goodput": _goodput([*earlier, first]),
        "samples_per_second": _rate(samples, first.step_seconds),
        "tokens_per_second": _rate(tokens, first.step_seconds),
        "mfu": _rate(first.flops_share or None, first.step_seconds),
        "loss": last and last.loss,
        "losses": last.values if last else {},
        "logged": first.logged,
        "spans": first.spans,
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
        "gpu": first.gpu | {"throttled": sorted(first.throttling.reasons)} if first.gpu else None,
        "moves": [{name: value for name, value in vars(move).items() if name != "traced"} for move in first.moves],
        "placement": first.placement and _placement(first.placement),
        "transfers": [traffic._asdict() for traffic in first.traffic.values()],
        "pipeline_calls": first.intervals["call"],
        "denoising_steps": first.denoising_steps,
        "components": {name: use._asdict() for name, use in first.components.items()},
        "by_rank": [_rank(rank) for rank in ranks],
        "dropped_events": sum(rank.dropped for rank in ranks),
        "damaged_lines": damaged_lines,
        "unchecked": coverage.unchecked(first),
        "findings": findings,
    }
    return {"verdict": verdict(summary)} | summary


def _status(ranks: Sequence[RankTotals], death: dict[str, Any] | None) -> str:
    if death:
        return next(rank.status for rank in ranks if rank.info.rank == death["rank"])
    return "running" if any(rank.status == "running" for rank in ranks) else "finished"


def _total(counts: Iterable[int | None]) -> int | None:
    measured = [count for count in counts if count is not None]
    return sum(measured) if measured else None


def _rate(amount: float | None, seconds: float) -> float | None:
    return amount / seconds if amount is not None and seconds else None


def _placement(placement: Placement) -> dict[str, Any]:
    needed = sum(placement.places.values()) + placement.gradients + (placement.optimizer_state or 0)
    return asdict(placement) | {"needed": needed, "fits": placement.capacity and needed <= placement.capacity}


def _goodput(runs: Sequence[RankTotals]) -> dict[str, Any] | None:
    wall, kept = sum(run.wall for run in runs), sum(run.kept_seconds for run in runs)
    if not (wall and any(run.seconds["forward"] and run.last_step for run in runs)):
        return None
    return {
        "share": kept / wall,
        "kept_seconds": kept,
        "wall_seconds": wall,
        "restarts": len(runs) - 1,
        "steps_redone": sum(run.redone for run in runs),
        "downtime_seconds": max(runs[-1].info.started + runs[-1].wall - runs[0].info.started - wall, 0.0),
    }


def _rank(rank: RankTotals) -> dict[str, Any]:
    steady = rank.steady
    per_step = {phase: steady.own(phase) / steady.steps for phase in steady.seconds} if steady.steps else {}
    return {
        "rank": rank.info.rank,
        "status": rank.status,
        "steps": rank.intervals["step"],
        "seconds_per_step": per_step and per_step | {"waiting": sum(steady.waited.values()) / steady.steps},
    }


def _merged_findings(ranks: Sequence[RankTotals]) -> list[dict[str, Any]]:
    """Bottlenecks are diagnosed again from the whole record, in place of those reported during the run."""
    merged: dict[tuple[object, ...], dict[str, Any]] = {}
    for rank in ranks:
        for found in rank.findings:
            if found.code not in bottlenecks.CODES or (found.code == "gpu-throttled" and rank is not ranks[0]):
                entry = merged.setdefault((found.code, found.step, found.message), _entry(found, []))
                if rank.info.rank not in entry["ranks"][-1:]:
                    entry["ranks"].append(rank.info.rank)
    everyone = [rank.info.rank for rank in ranks]
    diagnosed = [
        _entry(found, [found.evidence["rank"]] if found.code == "straggler" else everyone)
        for found in bottlenecks.diagnose(ranks)
    ]
    in_turn = [*merged.values(), *(entry for entry in diagnosed if entry["step"])]
    of_the_whole_run = [entry for entry in diagnosed if not entry["step"]]
    return sorted(in_turn, key=lambda entry: entry["step"] or 0) + of_the_whole_run


def _entry(found: Finding, ranks: list[int]) -> dict[str, Any]:
    entry = vars(found) | {"ranks": ranks}
    if found.corrected is None:
        del entry["corrected"]
    return entry
