"""Finds the rank that the others wait for. Their steps are as long as its own, so only the phases tell."""

import statistics
from collections.abc import Sequence

from observatory.core.findings import Finding, finding
from observatory.core.text import duration, listed
from observatory.detectors.notable import LEAST_PER_STEP, LEAST_SECONDS, LEAST_STEPS
from observatory.detectors.totals import RankTotals

# Under FSDP a rank also waits, unseen, in its forward and backward passes. It never does in these phases.
_SOLITARY = ("data", "optimizer", "gc", "log", "recovery")
_OTHERS = ("other", "forward", "backward")
_LEAST_SHARE = 0.15


def find_straggler(ranks: Sequence[RankTotals]) -> Finding | None:
    ranks = [rank for rank in ranks if rank.steady.steps >= LEAST_STEPS]
    if len(ranks) < 2:
        return None
    steps = min(rank.steady.steps for rank in ranks)
    step = statistics.median(sum(rank.steady.seconds.values()) / rank.steady.steps for rank in ranks)
    least = max(_LEAST_SHARE * step, LEAST_PER_STEP, LEAST_SECONDS / steps)
    excess = {phase: _excess([r.steady.own(phase) / r.steady.steps for r in ranks]) for phase in _SOLITARY + _OTHERS}
    in_all = _excess([sum(r.steady.own(phase) for phase in excess) / r.steady.steps for r in ranks])
    suspects = [
        (amount, index, phase) for phase in excess for index, amount in enumerate(excess[phase]) if amount >= least
    ]
    suspects = [s for s in suspects if s[2] in (*_SOLITARY, "other") or in_all[s[1]] >= least]
    if not suspects:
        return None
    amount, index, phase = max(suspects)
    number = ranks[index].info.rank
    slow = [ranks[each].info.rank for _, each, its_phase in suspects if its_phase == phase]
    others = listed([str(each) for each in slow if each != number], most=8)
    return finding(
        "straggler",
        None,
        f"Rank {number} takes {duration(amount)} more than the median rank in the phase {phase}, of a step of "
        f"{duration(step)}. The others wait for it." + f" Also slow there: rank {others}." * bool(others),
        "Nothing was changed.",
        rank=number,
        slow_ranks=slow[:100],
        phase=phase,
        seconds_per_step=amount,
        seconds_lost=amount * steps,
    )


def _excess(values: list[float]) -> list[float]:
    usual = statistics.median_low(values)
    return [value - usual for value in values]
