"""What a run's checks could not see. Only a run with nothing left out is called healthy."""

from observatory.core.findings import CATALOG
from observatory.detectors.totals import RankTotals

_EXPECTED = {
    "train": ("loss", "gradients", "weights", "step count", "memory growth", "time by phase"),
    "evaluate": ("evaluation loss",),
    "predict": ("evaluation loss",),
    "pipeline": ("latents",),
    "load": ("weights",),
}


def unchecked(rank: RankTotals) -> list[str] | None:
    """None for a record from before the checks were written down."""
    if rank.info.checks is None:
        return None
    evidence = [found.evidence for found in rank.findings if found.code in CATALOG]
    turned_off = [each["part"] for each in evidence if "part" in each]
    turned_off += [title for each in evidence for title in each.get("also_off", ())]
    out_of_reach = [each["unchecked"] for each in evidence if "unchecked" in each]
    checked = {name: part not in turned_off and name not in out_of_reach for name, part in rank.info.checks.items()}
    # These need something to have been measured.
    checked["loss"] = any(bucket.loss is not None for bucket in rank.history.buckets)
    checked["gradients"] = checked.get("gradients", False) and rank.last_step is not None
    checked["time by phase"] = rank.seconds["forward"] > 0
    checked["latents"] = rank.denoising_steps > 0 and "Checking latents" not in turned_off
    if not any(name.endswith("loss") for name in rank.evaluation):
        checked["evaluation loss"] = False
    return [name for name in _EXPECTED.get(rank.info.kind, ()) if not checked.get(name)]
