"""Why a loader is left where the script has it. It is moved only on proof that the script resumes."""

from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from observatory.core.batch_config import BatchConfig
from observatory.core.settings import Settings
from observatory.integrations.accelerate.resume import source
from observatory.integrations.accelerate.resume.counters import any_put_back
from observatory.integrations.accelerate.resume.epoch import LoaderEpoch
from observatory.integrations.accelerate.resume.history import SEVERAL_LOADERS
from observatory.integrations.accelerate.resume.saved import SavedLoop

SWITCH = "resume"
SKIP_THEM = "Skip the batches that were trained on, with accelerator.skip_first_batches."
AFTER_AN_UPDATE = "Call save_state right after an update, when accelerator.sync_gradients is true."


class Obstacle(NamedTuple):
    action: str
    advice: str = SKIP_THEM
    may_be_meant: bool = False  # whether the script may be right, wherever it goes on

    @classmethod
    def of(cls, cause: str, advice: str = SKIP_THEM, may_be_meant: bool = False) -> "Obstacle":
        return cls(f"Nothing was changed, because {cause}.", advice, may_be_meant)


def find_obstacle(
    saved: SavedLoop, epoch: LoaderEpoch, frames: Sequence[FrameType], settings: Settings
) -> Obstacle | None:
    if obstacle := next(_at_any_place(saved, epoch), None):
        return obstacle
    if not saved.position.is_start and (obstacle := next(_in_mid_epoch(saved, epoch, frames), None)):
        return obstacle
    return None if settings.allows(SWITCH) else Obstacle(settings.why_not(SWITCH))


def epochs_gone_on(saved: SavedLoop, epoch: LoaderEpoch) -> int:
    """By the script's own count, since the checkpoint."""
    name, then = saved.epoch_counter or ("", 0)
    return epoch.counters.get(name, then) - then


def _at_any_place(saved: SavedLoop, epoch: LoaderEpoch) -> Iterator[Obstacle]:
    loader, is_start = epoch.loader, saved.position.is_start
    if not loader.is_known:
        yield Obstacle.of("this kind of loader keeps its own place", may_be_meant=True)
    has_counted_on = any_put_back(saved.counters, epoch.counters) or (is_start and epochs_gone_on(saved, epoch) == 1)
    if epoch.skipped is None and not has_counted_on:
        cause = "the script has put back neither its step nor its epoch, as in a warm start"
        yield Obstacle.of(cause, "To resume, set the script's step and first epoch from the checkpoint.", True)
    if saved.irregular == SEVERAL_LOADERS:
        yield Obstacle.of(f"the loop {saved.irregular}", may_be_meant=is_start)
    if saved.loader.data != (data := loader.describe_data()):
        cause = f"the data was {saved.loader.data or 'unknown':.200} and is now {data:.200}"
        yield Obstacle.of(cause, "Resume with the dataset that it was trained on.", may_be_meant=True)
    if epoch.skipped is None and epoch.site != saved.site:
        yield Obstacle.of("another line of the script read the loader then")
    if epoch.skipped is not None and (epoch.skipped != saved.position.batches or not _is_same_loader(saved, epoch)):
        advice = f"Give skip_first_batches the batches that were trained in this epoch: {saved.position.batches}."
        yield Obstacle.of("the script skips batches by its own count", advice)


def _in_mid_epoch(saved: SavedLoop, epoch: LoaderEpoch, frames: Sequence[FrameType]) -> Iterator[Obstacle]:
    loader, progress = epoch.loader, saved.loader.progress
    if (progress.shape, progress.batches_per_pass) != (epoch.shape, epoch.batches):
        cause = f"it was saved with {_described(progress.shape, progress.batches_per_pass)}"
        advice = "Resume with the checkpoint's batch size, gradient accumulation and number of processes."
        yield Obstacle.of(f"{cause}, and this run has {_described(epoch.shape, epoch.batches)}", advice)
    if epochs_gone_on(saved, epoch) > 0:
        advice = "Begin the script's loop at the checkpoint's epoch."
        yield Obstacle.of("the script goes on with a later epoch", advice, may_be_meant=saved.was_left)
    if saved.is_own and (name := _changed_number(saved, epoch)):
        cause = f"{name} has another value now, so the script may have moved the data itself"
        yield Obstacle.of(cause, "Resume with the seed and the sampler that it was trained with.", may_be_meant=True)
    if saved.irregular:
        yield Obstacle.of(f"the loop {saved.irregular}")
    if epoch.skipped is not None:
        return
    if saved.unapplied:
        yield Obstacle.of("it was saved between two updates", AFTER_AN_UPDATE)
    if loader.is_stream and not (loader.stream_keeps_state and (saved.loader.stream_state or not loader.reads)):
        yield Obstacle.of("the stream has no state that tells where it begins")
    if reliance := source.relies_on_position(frames):
        yield Obstacle.of(f"the loop {reliance}")


def _is_same_loader(saved: SavedLoop, epoch: LoaderEpoch) -> bool:
    return saved.site.startswith(f"{epoch.place} ")


def _changed_number(saved: SavedLoop, epoch: LoaderEpoch) -> str | None:
    """Such as a sampler's first index. It may be as it was at the top of the run, or of the epoch."""
    changed = (name for name, now in epoch.data_numbers.items() if all(n.get(name) != now for n in saved.data_numbers))
    return next(changed, None)


def _described(shape: BatchConfig, batches: int | None) -> str:
    length = f", {batches} batches an epoch" if batches else ""
    return f"batch size {shape.batch}, accumulation {shape.accumulation}{length} and world size {shape.world}"
