"""Findings that spoil a result while the run looks well, as patterns for the label `code`."""

from observatory.core.catalog import data, updates

_OF_THE_LOSS = ("loss-spike", "training-diverged", "nonfinite-")
_OF_CHECKPOINTS = (
    "weights-not-saved",
    "weights-not-loaded",
    "checkpoint-of-another-run",
    "checkpoint-incomplete",
    "best-metric-reversed",
    "save-on-signal-unavailable",
    "save-on-signal-failed",
)

OF_DATA = "|".join(code for code in data.FINDINGS if not code.startswith(_OF_THE_LOSS))
OF_UPDATES = "|".join(code for code in updates.FINDINGS if not code.startswith(_OF_THE_LOSS + _OF_CHECKPOINTS))
OF_CHECKPOINTS = "|".join(_OF_CHECKPOINTS)
