"""The attempts of a job as one: what each did, what each restart cost, and the findings of them all."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from observatory.detectors.summary import Summary
from observatory.detectors.totals import RankTotals
from observatory.detectors.verdict import verdict

# They tell how an attempt ended, which its successor has made good.
_OF_AN_END = ("sigterm-handled", "signal-held", "saved-on-signal", "oom-fatal", "slowdown-limit")


def joined(summaries: Sequence[Summary], runs: Sequence[RankTotals]) -> Summary:
    """The keys `attempts` and `job`, from each attempt's summary and lowest rank. The oldest comes first."""
    attempts = [
        {"attempt": index + 1}
        | {key: summary[key] for key in ("run", "path", "started", "status", "verdict", "death", "wall_seconds")}
        | {
            "first_step": run.first_step,
            "last_step": summary["global_step"],
            "kept_steps": run.intervals["step"] - run.redone,
            "restart": _restart(runs[index - 1], run) if index else None,
        }
        for index, (summary, run) in enumerate(zip(summaries, runs, strict=True))
    ]
    return {"attempts": attempts, "job": _job(summaries, runs, attempts) if len(runs) > 1 else None}


def whole(summary: Summary) -> Summary:
    """With the job's verdict, findings and last figures in place of its last attempt's."""
    return summary | (summary.get("job") or {})


def standing(findings: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [found for found in findings if not found.get("superseded")]


def _restart(before: RankTotals, after: RankTotals) -> dict[str, float]:
    seconds = {
        "redone_seconds": before.wall - max(before.kept_until, _startup(before)),
        "downtime_seconds": after.info.started - before.info.started - before.wall,
        "startup_seconds": _startup(after),
    }
    seconds = {name: max(value, 0.0) for name, value in seconds.items()}
    return {"seconds": sum(seconds.values()), "steps_redone": before.redone} | seconds


def _startup(run: RankTotals) -> float:
    return run.wall if run.startup is None else run.startup


def _job(summaries: Sequence[Summary], runs: Sequence[RankTotals], attempts: list[dict[str, Any]]) -> Summary:
    findings = [
        found | {"attempt": attempt["attempt"], "superseded": _is_superseded(found, run, attempt["kept_steps"])}
        for summary, run, attempt in zip(summaries, runs, attempts, strict=True)
        for found in summary["findings"]
    ]
    kept = [summary for summary, attempt in zip(summaries, attempts, strict=True) if attempt["kept_steps"]]
    latest, time_lost = (kept or summaries)[-1], Counter[str]()
    for summary in kept:
        time_lost.update(summary["time_lost"])
    last = summaries[-1]
    death = last["death"] and last["death"] | {"step": last["death"]["step"] or _resumed_at(runs[-1])}
    told = last | {"findings": standing(findings), "time_lost": dict(time_lost.most_common()), "death": death}
    told["unchecked"] = latest["unchecked"]  # an attempt with no step left to do has seen nothing
    return {
        "verdict": verdict(told, len(runs)),
        "kept_steps": sum(attempt["kept_steps"] for attempt in attempts),
        "restart_seconds": sum(attempt["restart"]["seconds"] for attempt in attempts[1:]),
        **{key: latest[key] for key in ("global_step", "loss", "samples_per_second", "tokens_per_second")},
        **{key: {k: v for each in kept for k, v in each[key].items()} | last[key] for key in ("evaluation", "logged")},
        "device_peak": max((each["device_memory"] or {}).get("peak", 0) for each in summaries) or None,
        "findings": findings,
    }


def _resumed_at(run: RankTotals) -> int | None:
    return run.first_step and run.first_step - 1


def _is_superseded(found: dict[str, Any], run: RankTotals, kept_steps: int) -> bool:
    if run.kept_through is None:
        return False
    return not kept_steps or found["code"] in _OF_AN_END or (found["step"] or 0) > run.kept_through
