"""Where a checkpoint without our file stopped, by Trainer's own files."""

from pathlib import Path
from typing import Any

from observatory.core.batch_config import BatchConfig
from observatory.data.continuation import Progress, position_from_epoch
from observatory.engine.progress import DataProgress, Position
from observatory.integrations.transformers import adapter
from observatory.integrations.transformers.accounting.bookmark import DataloaderState
from observatory.integrations.transformers.accounting.checkpoint_files import saved_arguments, saved_world_size
from observatory.integrations.transformers.accounting.loader import Loader


def infer_bookmark(
    trainer: Any, checkpoint: Path, state: Any, ledger: DataProgress, loader: Loader
) -> DataloaderState | None:
    """None if the files do not tell."""
    arguments, now = saved_arguments(checkpoint), ledger.shape
    shape = _saved_shape(trainer, checkpoint, state, now)
    batches = ledger.promised
    if (shape.rows_per_batch, shape.drop_last) != (now.rows_per_batch, now.drop_last) and batches is not None:
        batches = None if ledger.pass_rows is None else shape.batches_for(ledger.pass_rows)
    # On a stream without a length, Trainer logs the pass plus the share of all the run's batches.
    per_epoch = batches or state.max_steps * shape.accumulation
    position = position_from_epoch(state.epoch or 0.0, per_epoch) if per_epoch else None
    if batches and shape == now and loader.uneven_lengths and batches != loader.uneven_lengths[1]:
        passes, updates = divmod(state.global_step, shape.updates_for(batches))  # the epoch is that of rank 0
        position = Position(passes, updates * shape.accumulation)
    if position is None:
        return None
    if ledger.promised is None and state.global_step >= state.max_steps and not position.batches:
        position = Position(position.epoch - 1, per_epoch)
    schedule_step = state.global_step
    if batches and not loader.is_stream and arguments.get("max_steps", -1) <= 0:  # a dropped window is no reason to lag
        schedule_step = position.epoch * shape.updates_for(batches) + shape.updates_for(position.batches)
    progress = Progress(state.global_step, schedule_step, state.max_steps, shape, position, batches)
    return DataloaderState(progress, ours=False)


def _saved_shape(trainer: Any, checkpoint: Path, state: Any, now: BatchConfig) -> BatchConfig:
    """The files have only the arguments, so the loader is taken to have followed them as it does now."""
    arguments, asked = saved_arguments(checkpoint), trainer._train_batch_size
    ranks = saved_world_size(checkpoint) or trainer.args.world_size
    was_split = arguments.get("split_batches", trainer.accelerator.split_batches)
    dropped = arguments.get("dataloader_drop_last", trainer.args.dataloader_drop_last)
    return BatchConfig(
        max(now.batch * (state.train_batch_size or asked) // asked, 1),
        int(arguments.get("gradient_accumulation_steps", now.accumulation)),
        1 if was_split else adapter.ranks_with_own_rows(trainer, ranks),
        now.drop_last if dropped == trainer.args.dataloader_drop_last else bool(dropped),
    )
