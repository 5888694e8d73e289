"""The first sentences of a report: how the run ended, what was wrong, corrected and unchecked, and what cost time."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from observatory.core.findings import CATALOG, SEVERITIES
from observatory.core.text import counted, duration, size
from observatory.detectors.totals import RankTotals

_NEAR_THE_LIMIT = 0.9
_SIGTERM = "sigterm-handled"
_PLACES = {code: place for place, code in enumerate(CATALOG)}


def likely_cause(ranks: Sequence[RankTotals]) -> dict[str, Any] | None:
    """Of a run that has died. The rank that died first is asked, since the others may only have followed it."""
    dead = [rank for rank in ranks if rank.status in ("failed", "killed")]
    if not dead:
        return None
    rank = min(dead, key=lambda rank: (rank.error is not None, rank.info.started + rank.wall))
    host = rank.host
    held = [str(found.evidence.get("signal")) for found in rank.findings if found.code == "signal-held"]
    saved = [found for each in ranks for found in each.findings if found.code == "saved-on-signal"]
    if named := re.fullmatch(r"(SIG[A-Z0-9]+)( at .*)?", rank.error or rank.crash or ""):
        cause, detail = named[1].lower(), named[0]
    elif rank.error:
        cause, detail = "exception", "SIGINT: " * rank.error.startswith("KeyboardInterrupt ") + rank.error
    elif host and host.used >= _NEAR_THE_LIMIT * host.limit:
        cause = "host-memory"
        detail = f"likely for lack of host memory: {size(host.used)} of {size(host.limit)} were in use"
    elif any(found.code == _SIGTERM for found in rank.findings):
        cause, detail = "sigterm", "after a SIGTERM"
    elif held:
        cause, detail = held[-1].lower(), f"after a {held[-1]}" + ", before its checkpoint was complete" * (not saved)
    else:
        signal = "a signal" if rank.info.kind == "load" else "SIGKILL"  # a load does not listen for SIGTERM
        cause, detail = "unknown", f"by {signal}, a crash in native code, or the loss of its machine"
    if saved:
        detail += f"; step {saved[-1].step} was saved"
    return {
        "cause": cause,
        "detail": detail,
        "rank": rank.info.rank,
        "step": rank.last_step and rank.last_step.step,
        "phase": rank.phase,
        "device_memory": rank.device or None,
        "host_memory": host and host._asdict(),
    }


def verdict(summary: Mapping[str, Any], attempt: int = 1) -> str:
    faults = [found for found in summary["findings"] if found["severity"] != "info"]
    faults.sort(key=lambda found: _PLACES.get(found["code"], len(_PLACES)))  # two threads find them, in any order
    counts = []
    for severity in reversed(SEVERITIES):
        if codes := [found["code"] for found in faults if found["severity"] == severity]:
            counts.append(f"{counted(len(codes), severity)} ({', '.join(dict.fromkeys(codes))})")
    outcome, unseen = _outcome(summary), "" if summary["death"] else _unseen(summary)
    outcome += f" in attempt {attempt}" * (attempt > 1)
    if counts:
        outcome += f", with {' and '.join(counts)}"
    elif not summary["death"]:
        outcome += ", with no warning" if unseen else ", healthy"
    ranked = ", then ".join(f"{duration(seconds)} to {code}" for code, seconds in summary["time_lost"].items())
    sentences = (outcome, _corrected(faults, summary["mode"]), ranked and f"It lost {ranked}", unseen)
    return " ".join(f"{sentence}." for sentence in sentences if sentence)


def _corrected(faults: Sequence[Mapping[str, Any]], mode: str) -> str:
    found = Counter(fault["code"] for fault in faults)
    corrected = Counter(fault["code"] for fault in faults if fault.get("corrected"))
    if not corrected:
        return 'Nothing was corrected, because mode="watch"' if faults and mode == "watch" else ""
    names = (code if n == found[code] else f"{code} ({n} of {found[code]})" for code, n in corrected.items())
    return f"Corrected: {', '.join(names)}"


def _unseen(summary: Mapping[str, Any]) -> str:
    if summary["unchecked"] is None:
        return "This older record does not say what was checked or corrected"
    names = summary["unchecked"] + ["the damaged part of the record"] * bool(summary["damaged_lines"])
    return f"Not checked: {', '.join(names)}" if names else ""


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
