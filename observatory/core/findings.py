"""What a finding is, and the catalog of their codes."""

from dataclasses import dataclass, field
from typing import Any

from observatory.core.catalog import data, memory, placement, runtime, speed, steps, updates
from observatory.core.catalog.kind import Kind
from observatory.core.catalog.kind import Severity as Severity
from observatory.core.privacy import redacted

SEVERITIES: tuple[Severity, ...] = ("info", "warning", "error")
CATALOG: dict[str, Kind] = {
    code: kind
    for subject in (steps, updates, data, memory, placement, speed, runtime)
    for code, kind in subject.FINDINGS.items()
}


@dataclass(frozen=True)
class Finding:
    """Something that went wrong in a run, or that Observatory changed.

    Args:
        code: A short name for the kind of finding, such as `"oom-recovered"`. Your detectors choose their own.
        severity: `"info"`, `"warning"` or `"error"`.
        step: The optimizer step, from 1, or None for the whole run. A detector's defaults to the step of its event.
        message: What happened.
        evidence: The figures behind it, as values that JSON can hold.
        action: What was done about it.
        advice: What to change so that it does not happen again.
        corrected: Whether the fault was fixed or survived. None in a record that does not say.

    Example:
        ```python
        Finding("loss-spike", "warning", 120, "The loss tripled.", {"loss": 9.3}, advice="Lower learning_rate.")
        ```
    """

    code: str
    severity: Severity = "warning"
    step: int | None = None
    message: str = ""
    evidence: dict[str, Any] = field(default_factory=dict)
    action: str = ""
    advice: str = ""
    corrected: bool | None = False


def finding(
    code: str,
    step: int | None,
    message: str,
    action: str,
    *,
    severity: Severity | None = None,
    advice: str | None = None,
    corrected: bool = False,
    **evidence: object,
) -> Finding:
    """Builds a finding with the catalog's defaults. Evidence that was not measured is left out.

    `corrected` means that the fault was fixed or survived, and not only reported, limited or met with a stop.
    """
    kind = CATALOG[code]
    measured = {name: value for name, value in evidence.items() if value is not None}
    message, action = redacted(message), redacted(action)
    return Finding(code, severity or kind.severity, step, message, measured, action, advice or kind.advice, corrected)


class FirstTime(set[object]):
    """A set that, when called with an item, adds it and returns whether it was new."""

    def __call__(self, subject: object) -> bool:
        is_new = subject not in self
        self.add(subject)
        return is_new


class Repeats:
    """Rate-limits a finding that recurs: the first ten are reported, and then each power of two."""

    def __init__(self) -> None:
        self.count = 0

    def speaks(self) -> bool:
        self.count += 1
        return self.count <= 10 or self.count.bit_count() == 1
