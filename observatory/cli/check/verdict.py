"""What `observatory check` prints, and its exit code."""

from pathlib import Path
from typing import Any, NamedTuple

from observatory.cli.check.outcome import Outcome
from observatory.core.privacy import redacted
from observatory.core.text import counted, duration, printable
from observatory.report.facts import facts
from observatory.report.reader import Record
from observatory.report.terminal import render_finding

_FINE, _WRONG, _UNCHECKED = 0, 1, 2


class Verdict(NamedTuple):
    text: str
    code: int


def verdict(outcomes: list[Outcome], exit_code: int | None) -> Verdict:
    """`exit_code` is the command's own, if it has ended by itself."""
    failure = next((each.cause for each in outcomes if each.has_failed), None)
    failure = failure or (f"it exited with {exit_code}" if exit_code else None)
    if (trained := next((each for each in outcomes if each.record), None)) is None:
        if failure:
            return Verdict(_headline(f"The script failed before a step was checked: {failure}."), _WRONG)
        cause = f"it was ended before it trained, since {outcomes[0].cause}" if outcomes else "it never trained"
        return Verdict(_headline(f"The script was not checked: {cause}."), _UNCHECKED)
    summary = Record(Path(trained.record or "")).summary()
    findings = [found for found in summary["findings"] if not (trained.is_warming_up and _waits_for_warmup(found))]
    faults = list(dict.fromkeys(found["code"] for found in findings if found["severity"] != "info"))
    steps = counted(trained.steps, "step")
    if failure:
        sentences = [f"The script failed after {steps}: {failure}."]
    else:
        said = f"{counted(len(faults), 'warning')} ({', '.join(faults)})" if faults else "No warning"
        sentences = [f"{said} in {steps}."] + [f"The script was ended there, since {trained.cause}."] * bool(
            trained.cause
        )
        sentences += [f"Not checked: {', '.join(summary['unchecked'])}."] if summary["unchecked"] else []
    lines = [_headline(" ".join(sentences))]
    lines += [printable(f"  {label:<9}{text}") for label, text in _figures(summary, trained).items() if text]
    lines += [f"\n{render_finding(found, len(summary['ranks']))}" for found in findings]
    return Verdict("\n".join(lines), _WRONG if failure or faults else _FINE)


def _headline(text: str) -> str:
    return printable(redacted(f"Observatory check: {text}"))


def _waits_for_warmup(found: dict[str, Any]) -> bool:
    """At the first rates of a warmup, a weight may rightly stay as it is."""
    return found["code"] == "parameters-unchanged" and "does not hold" not in found["message"]


def _figures(summary: dict[str, Any], outcome: Outcome) -> dict[str, str | None]:
    known, each, planned = dict(facts(summary)), outcome.seconds_per_step, outcome.planned_steps
    total = f"about {duration(each * planned)} for {counted(planned, 'step')}" if each and planned else None
    return {
        "run": known.get("run"),
        "memory": known.get("memory") and f"at its peak: {known['memory']}",
        "step": duration(each) if each else None,
        "duration": total and f"{total}, without evaluations and checkpoints",
    }
