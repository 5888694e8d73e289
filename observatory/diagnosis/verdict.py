"""The first sentences of a report: how the run ended, what is wrong with it, and what cost the most time."""

from collections.abc import Mapping, Sequence
from typing import Any

from observatory.core.findings import SEVERITIES
from observatory.core.text import counted, duration, size
from observatory.diagnosis.totals import RankTotals

_NEAR_THE_LIMIT = 0.9
_SIGTERM = "sigterm-handled"


def likely_cause(ranks: Sequence[RankTotals]) -> dict[str, Any] | None:
    """Of a run that has died. The rank that died first is asked, since the others may only have followed it."""
    dead = [rank for rank in ranks if rank.status in ("failed", "killed")]
    if not dead:
        return None
    rank = min(dead, key=lambda rank: (rank.error is not None, rank.info.started + rank.wall))
    host = rank.host
    if rank.error:
        cause, detail = "sigterm" if rank.error == "SIGTERM" else "exception", rank.error
    elif host and host.used >= _NEAR_THE_LIMIT * host.limit:
        cause = "host-memory"
        detail = f"likely for lack of host memory: {size(host.used)} of {size(host.limit)} were in use"
    elif any(found.code == _SIGTERM for found in rank.findings):
        cause, detail = "sigterm", "after a SIGTERM"
    else:
        signal = "a signal" if rank.info.kind == "load" else "SIGKILL"  # a load does not listen for SIGTERM
        cause, detail = "unknown", f"by {signal}, a crash in native code, or the loss of its machine"
    return {
        "cause": cause,
        "detail": detail,
        "rank": rank.info.rank,
        "step": rank.last_step and rank.last_step.step,
        "phase": rank.phase,
        "device_memory": rank.device or None,
        "host_memory": host and host._asdict(),
    }


def verdict(summary: Mapping[str, Any]) -> str:
    findings = summary["findings"]
    parts = []
    for severity in reversed(SEVERITIES[1:]):
        if codes := [found["code"] for found in findings if found["severity"] == severity]:
            parts.append(f"{counted(len(codes), severity)} ({', '.join(dict.fromkeys(codes))})")
    outcome = _outcome(summary)
    if not parts:
        return f"{outcome}." if summary["death"] else f"{outcome}, healthy."
    ranked = ", then ".join(f"{duration(seconds)} to {code}" for code, seconds in summary["time_lost"].items())
    return f"{outcome}, with {' and '.join(parts)}." + (f" It lost {ranked}." if ranked else "")


def _outcome(summary: Mapping[str, Any]) -> str:
    if not (death := summary["death"]):
        step, last = summary["global_step"] or 0, summary["planned_steps"] or 0
        terminated = any(found["code"] == _SIGTERM for found in summary["findings"])
        if terminated and summary["status"] == "finished" and step < last:
            return f"Stopped at step {step} of {last} after a SIGTERM"
        return "Stalled" if summary["stalled"] else str(summary["status"].capitalize())
    when = f"after step {death['step']}" if death["step"] else "before its first step"
    when = when if summary["kind"] == "train" else f"in its {summary['kind']} run"
    phase = f", in the phase {death['phase']}" if death["phase"] not in (None, "other") else ""
    rank = f"rank {death['rank']}: " if summary["world_size"] > 1 else ""
    return f"{summary['status'].capitalize()} {when}{phase} ({rank}{death['detail']})"
