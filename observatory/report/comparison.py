"""What changed from one run to another."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from observatory.core.errors import RecordError
from observatory.core.text import duration, printable, size
from observatory.detectors.summary import Summary
from observatory.report.arguments import differing
from observatory.report.job import standing, whole


class Change(NamedTuple):
    name: str
    before: float
    after: float
    show: Callable[[float], str]
    is_gated: bool = False  # higher is worse, and counts against a threshold

    @property
    def growth(self) -> float | None:
        growth = (self.after - self.before) / abs(self.before) if self.before else math.nan
        return growth if math.isfinite(growth) else None


def changes(before: Summary, after: Summary) -> list[Change]:
    """Only what both runs measured."""
    old, new = dict(_figures(before)), dict(_figures(after))
    # Where the batch has changed, a longer step is no regression.
    speed = next((name for name in _SPEEDS if old.get(name) and new.get(name)), None)
    return [
        Change(
            name,
            value,
            other,
            _FORMS.get(name, duration if name.lstrip().startswith("time ") else _number),
            name in (speed, "device peak"),
        )
        for name, value in old.items()
        if value is not None and (other := new.get(name)) is not None and (value or other)
    ]


def regressions(before: Summary, after: Summary, threshold: float) -> list[str]:
    """Raises rather than pass two runs that it could not compare."""
    gated = [change for change in changes(before, after) if change.is_gated and change.growth is not None]
    reasons = [f"{change.name} grew by {change.growth:.1%}" for change in gated if (change.growth or 0) > threshold]
    reasons += [f"new error {code}" for code in sorted(_codes(after, "error") - _codes(before, "error"))]
    reasons += [f"the second run {after['status']}"] * bool(after["death"])
    if not reasons and not (gated and before["kind"] == after["kind"]):
        raise RecordError(
            f"--threshold has nothing to compare in A ({before['run']}) and B ({after['run']}). It needs two runs of "
            "one kind, with a device peak or with steps after the first. Name their folders."
        )
    return reasons


def render(before: Summary, after: Summary) -> str:
    runs = (("A", whole(before)), ("B", whole(after)))
    lines = [f"{label}: {run['name']} ({run['run']}): {run['verdict']}" for label, run in runs]
    lines += ["A and B are the same run."] * (before["run"] == after["run"])
    rows = changes(before, after)
    width = max([28, *(len(change.name) for change in rows)])
    lines += ["", f"{'':<{width}}{'A':>14}{'B':>14}{'change':>10}"]
    for change in rows:
        growth = "" if not change.growth else f"{change.growth:+.1%}"
        old, new = change.show(change.before), change.show(change.after)
        lines.append(f"{change.name:<{width}}{old:>14}{new:>14} {growth:>9}")
    setups = [{key: run[key] for key in ("device", "world_size", "mode")} | run["versions"] for run in (before, after)]
    notes = [
        f"{key}: {value} -> {setups[1].get(key)}" for key, value in setups[0].items() if value != setups[1].get(key)
    ]
    arguments = differing([before["arguments"], after["arguments"]])
    notes += [f"{name}: {old} -> {new}" for name, (old, new) in arguments.items()]
    if resumed := [label for label, run in runs if run["job"]]:
        notes.append(f"resumed: {' and '.join(resumed)}, whose counts and times are those of the last attempt")
    for label, first, second in (("only in A", before, after), ("only in B", after, before)):
        if codes := _codes(first) - _codes(second):
            notes.append(f"findings {label}: {', '.join(sorted(codes))}")
    return "\n".join(map(printable, lines + [""] * bool(notes) + notes))


def _number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


_SPEEDS = ("time per 1,000 tokens", "time per sample", "time per step")
_FORMS: dict[str, Callable[[float], str]] = {
    "wall time": duration,
    "device peak": size,
    "host peak RSS": size,
    "goodput": "{:.0%}".format,
}
_TRAINERS_SPEEDS = ("_runtime", "_samples_per_second", "_steps_per_second")


def _figures(run: Summary) -> Iterator[tuple[str, float | None]]:
    yield from ((key, run[key]) for key in ("steps", "samples", "tokens", "epochs", "loss"))
    yield from ((name, value) for name, value in run["evaluation"].items() if not name.endswith(_TRAINERS_SPEEDS))
    yield "wall time", run["wall_seconds"]
    phases = run["by_rank"][0]["seconds_per_step"]  # without the first step
    step = (
        sum(phases.values()) or (run["denoising_steps"] and run["seconds"]["forward"] / run["denoising_steps"]) or None
    )
    yield "time per step", step
    yield from ((f"  time in {phase}", seconds) for phase, seconds in phases.items())
    counted = len(run["ranks"]) / max(run["world_size"], len(run["ranks"]))  # the others' files may be on other nodes
    for name, key, per in ((_SPEEDS[1], "samples", 1), (_SPEEDS[0], "tokens", 1000)):
        yield name, per * step * run["steps"] * counted / run[key] if step and run[key] else None
    yield "goodput", run["goodput"] and run["goodput"]["share"]
    yield "device peak", (run["device_memory"] or {}).get("peak")
    yield "host peak RSS", run["host_memory"] and run["host_memory"]["peak_rss"]


def _codes(run: Summary, *severities: str) -> set[str]:
    findings = standing(whole(run)["findings"])
    return {found["code"] for found in findings if found["severity"] in (severities or ("warning", "error"))}
