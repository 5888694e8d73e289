"""Where a checkpoint without our file stopped, by Trainer's own files."""

from pathlib import Path
from typing import Any

from observatory.compat import transformers as compat
from observatory.core.batch_config import BatchConfig
from observatory.data.continuation import Progress, position_from_epoch
from observatory.data.dataloader_state import DataloaderState
from observatory.engine.epoch_tracker import EpochTracker, Position
from observatory.integrations.accelerate.dataloader import DataloaderInfo
from observatory.integrations.transformers.resume.checkpoint_files import saved_arguments, saved_world_size


def infer_state(
    trainer: Any, checkpoint: Path, state: Any, tracker: EpochTracker, loader: DataloaderInfo
) -> DataloaderState | None:
    """None if the files do not tell."""
    arguments, now = saved_arguments(checkpoint), tracker.config
    shape = _saved_shape(trainer, checkpoint, state, now)
    batches = tracker.promised
    if (shape.rows_per_batch, shape.drop_last) != (now.rows_per_batch, now.drop_last) and batches is not None:
        batches = None if tracker.epoch_rows is None else shape.batches_for(tracker.epoch_rows)
    # On a stream without a length, Trainer logs the pass plus the share of all the run's batches.
    per_epoch = batches or state.max_steps * shape.accumulation
    position = position_from_epoch(state.epoch or 0.0, per_epoch) if per_epoch else None
    if batches and shape == now and loader.uneven_lengths and batches != loader.uneven_lengths[1]:
        passes, updates = divmod(state.global_step, shape.updates_for(batches))  # the epoch is that of rank 0
        position = Position(passes, updates * shape.accumulation)
    if position is None:
        return None
    if tracker.promised is None and state.global_step >= state.max_steps and not position.batches:
        position = Position(position.epoch - 1, per_epoch)
    schedule_step = state.global_step
    if (
        batches and not loader.is_stream and arguments.get("max_steps", -1) <= 0
    ):  # a dropped last step is no reason to lag
        schedule_step = position.epoch * shape.updates_for(batches) + shape.updates_for(position.batches)
    progress = Progress(state.global_step, schedule_step, state.max_steps, shape, position, batches)
    return DataloaderState(progress, ours=False)


def _saved_shape(trainer: Any, checkpoint: Path, state: Any, now: BatchConfig) -> BatchConfig:
    """The files have only the arguments, so the loader is taken to have followed them as it does now."""
    arguments, asked = saved_arguments(checkpoint), compat.batch_size(trainer)
    ranks = saved_world_size(checkpoint) or trainer.args.world_size
    was_split = arguments.get("split_batches", trainer.accelerator.split_batches)
    dropped = arguments.get("dataloader_drop_last", trainer.args.dataloader_drop_last)
    return BatchConfig(
        max(now.batch * (state.train_batch_size or asked) // asked, 1),
        int(arguments.get("gradient_accumulation_steps", now.accumulation)),
        1 if was_split else compat.ranks_with_own_rows(trainer, ranks),
        now.drop_last if dropped == trainer.args.dataloader_drop_last else bool(dropped),
    )
