"""The finding of a resume, once the first update has shown where the loop went on."""

from dataclasses import dataclass, field
from typing import Any

from observatory.core.batch_config import ceil_div
from observatory.core.findings import Finding, finding
from observatory.core.text import counted, listed
from observatory.integrations.accelerate.resume.counters import counters_in, risen, script_frames
from observatory.integrations.accelerate.resume.epoch import LoaderEpoch
from observatory.integrations.accelerate.resume.history import are_equal
from observatory.integrations.accelerate.resume.moving import Mover
from observatory.integrations.accelerate.resume.obstacles import AFTER_AN_UPDATE, SKIP_THEM, Obstacle, epochs_gone_on
from observatory.integrations.accelerate.resume.saved import SavedLoop
from observatory.snapshots.random_state import RandomState

_NEW_ORDER = "The epoch is shuffled anew, so its rows may repeat or be missed."


@dataclass
class Attempt:
    """What was done with one iteration over a loader, after `load_state`."""

    obstacle: Obstacle | None = None
    ranks_without_state: list[int] = field(default_factory=list)
    index_restarts: bool = False  # under `skip_first_batches`, in a loop that uses it


def moved(saved: SavedLoop, epoch: LoaderEpoch, attempt: Attempt, mover: Mover, skipped: int) -> Finding:
    """`skipped` is the number of batches that the script has left out by itself."""
    batches, lost = saved.position.batches, (epoch.first_trained or 0) - saved.position.batches
    message, advice, doubts, notes = _stopped(saved), None, [], []
    action = f"The run goes on at {_place(saved, batches + lost)}, with the saved order and random state."
    if is_corrected := skipped < batches:
        message += f" The script would go on at {_place(saved, skipped)}."
        advice = SKIP_THEM
    if lost:
        doubts.append(f"the script has passed over {counted(lost, 'batch', 'batches')} more")
        advice = "Skip only the batches that were trained on."
    if saved.unapplied:
        doubts.append(
            f"the checkpoint lacks the gradients of {counted(saved.unapplied, 'micro-batch', 'micro-batches')}"
        )
        advice = AFTER_AN_UPDATE
    if ranks := [str(rank) for rank in attempt.ranks_without_state]:
        doubts.append(f"the checkpoint has no random state of rank {listed(ranks)}, whose draws are new")
        advice = "Call accelerator.save_state on every process, and not only on the main one."
    if mover.was_reseeded:
        notes.append("The script has set a new seed, which is kept.")
    if saved.in_step and batches:
        notes.append("It was saved after the next batch had been fetched, so random augmentation may differ.")
    if saved.position.epoch and epoch.loader.has_own_sampler:
        notes.append("If the script's sampler keeps more than its generators from epoch to epoch, the order is new.")
    if attempt.index_restarts:
        notes.append("The loop's batch index begins at 0 again, as it does without Observatory.")
    if mover.new_draws:
        notes.append(f"If the loader's workers draw random numbers, those are new. {mover.new_draws}")
    action = " ".join((action, *notes, *([f"This is inexact: {'; '.join(doubts)}."] if doubts else [])))
    code = "resume-misplaced" if is_corrected or doubts else "resumed"
    evidence: dict[str, Any] = _evidence(saved) | {"exact": not (doubts or notes)}
    return finding(code, saved.step + 1, message, action, advice=advice, corrected=is_corrected, **evidence)


def left_alone(saved: SavedLoop, epoch: LoaderEpoch, obstacle: Obstacle) -> Finding:
    went_on, position = epoch.first_trained or 0, saved.position
    rows = went_on * epoch.shape.rows_per_batch
    due = (position.batches - saved.unapplied) * saved.loader.progress.shape.rows_per_batch if position.batches else 0
    is_later_epoch = not position.is_start and epochs_gone_on(saved, epoch) > 0
    is_right = not is_later_epoch and (rows == due or (bool(saved.irregular) and rows > due))
    message = _stopped(saved)
    if epoch.loader.is_known:
        message += f" The script goes on at batch {went_on + 1} of {'a later' if is_later_epoch else 'the'} epoch."
    if is_right and not (position.is_start or _has_saved_order(saved, epoch)):
        message, is_right = f"{message} {_NEW_ORDER}", False
    options: dict[str, Any] = _evidence(saved)
    if is_right or not epoch.loader.is_known:
        return finding("resumed", saved.step + 1, message, obstacle.action, **options)
    options |= {"severity": "info"} if obstacle.may_be_meant else {"exact": False}
    return finding("resume-misplaced", saved.step + 1, message, obstacle.action, advice=obstacle.advice, **options)


def without_file(step: int, epoch: LoaderEpoch, loaded: RandomState) -> Finding:
    """`step` is the optimizer's, and 0 if it keeps none."""
    went_on, loader = epoch.first_trained or 0, epoch.loader
    per_update = max(epoch.trained - went_on, epoch.shape.accumulation)
    due = step % ceil_div(epoch.batches, per_update) * per_update if epoch.batches and loader.is_known else None
    message = f"The checkpoint {f'of step {step} ' if step else ''}does not tell where in the data it stopped."
    action = "Nothing was changed. The checkpoints of this run will tell."
    options: dict[str, Any] = {"checkpoint_step": step or None}
    is_shuffled_globally = not (loader.order_is_seeded or loader.sampler_generators)
    if due and not went_on and not epoch.is_irregular:
        message += f" By its step that was after batch {due} of an epoch, and the script begins the epoch again."
        is_resume = (step, step + 1) in risen(epoch.counters, counters_in(script_frames())).values()  # or a warm start
        options |= {"advice": SKIP_THEM, "severity": None if is_resume else "info", "exact": False}
    elif due and is_shuffled_globally and are_equal(epoch.order.random.host, loaded.host):
        message += f" The script goes on at batch {went_on + 1}. {_NEW_ORDER}"
        options |= {"advice": "Use DataLoaderConfiguration(use_seedable_sampler=True), and set_epoch.", "exact": False}
    return finding("resume-misplaced" if "exact" in options else "resumed", step + 1, message, action, **options)


def _has_saved_order(saved: SavedLoop, epoch: LoaderEpoch) -> bool:
    loader, order = epoch.loader, saved.loader.epoch_order
    if loader.sampler_generators:
        return are_equal(epoch.sampler_state, saved.loader.sampler_state)
    if not loader.order_is_seeded:
        return order is not None and are_equal(epoch.order.random.host, order.random.host)
    follows_epoch = any(hasattr(maker, "set_epoch") for maker in loader.order_makers.values())
    return epoch.iteration == saved.iteration or not follows_epoch


def _stopped(saved: SavedLoop) -> str:
    position = saved.position
    place = (
        f"before epoch {position.epoch + 1}" if position.is_start else f"after {_place(saved, position.batches - 1)}"
    )
    return f"The checkpoint of step {saved.step} stopped {place}."


def _place(saved: SavedLoop, index: int) -> str:
    return f"batch {index + 1} of epoch {saved.position.epoch + 1}"


def _evidence(saved: SavedLoop) -> dict[str, Any]:
    position, shape = saved.position, saved.loader.progress.shape
    return {"checkpoint_step": saved.step, "epoch": position.epoch + 1, "row": position.rows_in_epoch(shape)}
