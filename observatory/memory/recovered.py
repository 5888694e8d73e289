"""The finding for an error that a training step has survived."""

from typing import Any

from observatory.memory.breakdown.explainer import Explainer
from observatory.memory.failure import Failure
from observatory.memory.plugin import MemoryPlugin


def report_recovery(plugin: MemoryPlugin, failure: Failure, action: str, parts: int = 2, **evidence: Any) -> None:
    """`parts` are those into which the micro-batch had to be split."""
    explainer, breakdown, memory = plugin.find(Explainer), failure.breakdown, failure.memory
    advice = explainer.advise(failure) if explainer and memory else None
    plugin.report(
        "oom-recovered",
        f"{plugin.what_happened(failure)} {breakdown or ''}".strip(),
        action,
        advice=advice.text if advice else plugin.advice_for(failure, parts),
        corrected=True,
        phase=failure.phase,
        requested_bytes=failure.requested,
        allocated_bytes=memory and memory.allocated,
        capacity_bytes=memory and memory.capacity,
        fragmented=failure.is_fragmentation,
        **(breakdown.evidence() if breakdown else {}),
        **(advice.evidence() if advice else {}),
        **evidence,
    )
