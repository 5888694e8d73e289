"""The known faults of the libraries, and which of them the installed releases have."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from observatory.core.settings import Settings
from observatory.core.text import counted


class Fault(NamedTuple):
    releases: str  # empty for all
    code: str
    switch: str | None  # None for one that is only reported
    text: str


FAULTS = {
    "transformers": (
        Fault("<4.52", "steps-miscounted", "steps", "An epoch's steps are rounded down, so a run stops early."),
        Fault("<4.52", "last-window-dropped", "steps", "The last batches of an epoch can be left out."),
        Fault("==4.56.*", "resume-misplaced", "resume", "A resume can drop the last step, or shuffle differently."),
        Fault(">=5", "weights-not-loaded", "resume", "A resume leaves most weights of ViT, Mixtral or LLaVA unloaded."),
        Fault(">=5.27", "nonfinite-eval-loss", None, "Batches with a NaN loss are left out of eval_loss."),
        Fault(">=4.50", "warmup-failed", "warmup", "A load dies if the allocator warmup runs out of memory."),
        Fault("<5", "offload-fallback", "offload-weights", "Trainer() raises on a model that device_map offloaded."),
        Fault(">=5", "offload-fallback", "offload-weights", "Layers that device_map offloaded silently do not train."),
        Fault("", "resume-misplaced", "resume", "A resume with a new batch size loses or repeats rows."),
        Fault("", "gradient-inflated", "loss-weight", "A forward(**kwargs) with a mean loss inflates the gradient."),
        Fault("", "nonfinite-loss", "skip-update", "A NaN loss is hidden from the logs, and its update is applied."),
        Fault("", "arguments-overridden", None, "A resume loads the old learning_rate over a new one."),
        Fault("", "batch-size-restart", None, "auto_find_batch_size restarts the counters, but not the weights."),
    ),
    "accelerate": (Fault("", "resume-misplaced", "resume", "load_state does not restore the place in the epoch."),),
    "diffusers": (
        Fault("", "meta-execution-device", "execution-device", "A component on meta can become the pipeline's device."),
        Fault("", "offload-files-foreign", "group-offload", "Another model's files in an offload folder are run."),
        Fault(
            "", "offloaded-weights-saved", "group-offload", "Saving a model that is offloaded to disk stores garbage."
        ),
    ),
}


def sections(versions: Mapping[str, str], settings: Settings) -> Iterator[tuple[str, list[str]]]:
    """A title and its lines for each installed library."""
    for library, faults in FAULTS.items():
        if library in versions:
            yield (
                f"Known faults that apply to {library} {versions[library]}",
                _lines(faults, versions[library], settings),
            )


def _lines(faults: tuple[Fault, ...], version: str, settings: Settings) -> list[str]:
    try:
        release = Version(version).base_version  # 5.0.0.dev0 already behaves as 5.0 does
    except InvalidVersion:
        return ["unknown, since that is no release number"]
    lines = [_line(fault, settings) for fault in faults if release in SpecifierSet(fault.releases)]
    others = len(faults) - len(lines)
    return lines + [f"This release is free of {counted(others, 'fault')} that others have."] * bool(others)


def _line(fault: Fault, settings: Settings) -> str:
    if fault.switch is None:
        done = "reported"
    elif settings.allows(fault.switch):
        done = "corrected"
    else:
        done = "only reported, with " + ("mode=watch" if settings.mode == "watch" else f"disable={fault.switch}")
    return f"{fault.code} ({fault.releases or 'all releases'}; {done}): {fault.text}"
