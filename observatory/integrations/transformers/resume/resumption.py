"""Works out from a checkpoint where this run must go on, and what about that is in doubt."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from observatory.compat import transformers as compat
from observatory.core.batch_config import BatchConfig, ceil_div
from observatory.data import dataloader_state
from observatory.data.continuation import Continuation, at_same_share, continue_from, step_fits_position
from observatory.data.dataloader_state import DataloaderState
from observatory.engine.epoch_tracker import EpochTracker, Position
from observatory.integrations.accelerate.dataloader import DataloaderInfo
from observatory.integrations.accelerate.fast_forward import can_skip_rows, workers_draws
from observatory.integrations.transformers import facts
from observatory.integrations.transformers.resume.checkpoint_files import (
    STATE,
    had_other_ranks,
    has_optimizer_files,
    saved_arguments,
)
from observatory.integrations.transformers.resume.stock_checkpoint import infer_state


@dataclass(frozen=True)
class Resumption:
    saved: DataloaderState
    plan: Continuation
    shape: BatchConfig
    skips_data: bool
    has_optimizer: bool  # and the scheduler
    doubts: list[str] = field(default_factory=list)
    rereads: bool = False  # the rows before the checkpoint, which takes the workers' generators to where they were
    new_draws: str | None = None  # why the workers' random numbers, if they draw any, are not the uninterrupted run's
    knows_row: bool = True

    @property
    def step(self) -> int:
        return self.saved.progress.step

    @property
    def is_finished(self) -> bool:
        return self.plan.last_step <= self.step

    @property
    def has_saved_shape(self) -> bool:
        return self.saved.ours and self.saved.progress.shape == self.shape

    def place(self, position: Position) -> str:
        return f"row {position.rows_in_epoch(self.shape)} of epoch {position.epoch + 1}"

    @property
    def stopped_at(self) -> str:
        position, shape = self.saved.progress.position, self.saved.progress.shape
        row = f"at row {position.rows_in_epoch(shape)} of" if self.knows_row else "in"
        return f"{row} epoch {position.epoch + 1}"

    def agrees_with(self, trainers: Position, trainers_total: int) -> bool:
        """Whether Trainer, left alone, goes on at the same row and on the same schedule."""
        if self.is_finished:
            return self.step >= trainers_total
        same_row = self.place(trainers) == self.place(self.plan.position) or not self.skips_data
        return same_row and self.plan.schedule_step == self.step


def work_out(
    trainer: Any, folder: Path, loader: DataloaderInfo, tracker: EpochTracker, total: int, exact: bool
) -> Resumption | None:
    """None if the checkpoint does not tell, or the loader is of a kind that we cannot move."""
    args, shape = trainer.args, tracker.config
    # The Trainer's own copy may have this run's length by now.
    state = type(trainer.state).load_from_json(str(folder / STATE))
    saved = dataloader_state.read(folder, args.process_index, had_other_ranks(folder, args.world_size), state)
    saved = saved or infer_state(trainer, folder, state, tracker, loader)
    if saved is None or not loader.is_known:
        return None
    progress, doubts = saved.progress, []
    resized = (shape.batch, shape.world) != (progress.shape.batch, progress.shape.world)
    rows = 0 if args.ignore_data_skip else progress.position.rows_in_epoch(progress.shape)
    has_new_data = saved.data not in (data := loader.describe_data(), None)
    knows_row = saved.ours or step_fits_position(progress)
    if rows and not has_new_data and (moved := at_same_share(progress, shape, tracker.promised, tracker.epoch_rows)):
        doubts.append("an epoch has other rows in this shape, so it goes on at the same share, and some may repeat")
        progress = moved
    elif rows and (resized or progress.position.rows) and not can_skip_rows(loader, shape):
        cause = "the batch size" if shape.world == progress.shape.world else "the number of ranks"
        doubts.append(f"this loader's order depends on {cause}, so rows of this epoch may repeat or be missed")
        progress = replace(
            progress,
            position=Position(progress.position.epoch, rows // shape.rows_per_batch),
            shape=replace(progress.shape, batch=shape.batch, world=shape.world),
            batches_per_pass=None,
        )
    elif rows and not saved.epoch_order and not loader.order_is_seeded:
        doubts.append("the checkpoint does not tell the order of this epoch, so its rows may repeat or be missed")
    if rows and has_new_data:
        if not doubts or shape.world == saved.progress.shape.world:  # a rank's share of the shards changes with it
            doubts.append(f"the data was {saved.data:.200} and is now {data:.200}, so rows may repeat or be missed")
        saved = replace(saved, stream_state=None)
    elif rows and not resized and progress.batches_per_pass not in (tracker.promised, None):
        doubts.append(f"an epoch had {progress.batches_per_pass} batches and now has {tracker.promised}")
    elif rows and not knows_row:
        doubts.append("the checkpoint's step and epoch do not fit this dataset, so the row is a guess from the epoch")
    if not (saved.ours or args.ignore_data_skip) and progress.position.epoch and loader.reads_own_shards(shape.world):
        doubts.append("the checkpoint tells only the place of rank 0, and one with other shards may have had another")
    if rows and loader.follows_trainers_seed:
        doubts += _new_seed(saved_arguments(folder), args)
    plan = continue_from(progress, shape, tracker.promised, tracker.epoch_rows, total, args.max_steps <= 0)
    has_optimizer = compat.overrides(trainer, compat.LOAD_OPTIMIZER) or has_optimizer_files(folder)
    if not has_optimizer:
        doubts.append("the checkpoint has no optimizer or scheduler, as with save_only_model, so they are built anew")
    doubts += _unsaved_state(args, plan.position)
    if args.ignore_data_skip:
        passes = tracker.promised and ceil_div(plan.last_step - progress.step, shape.updates_for(tracker.promised))
        plan = replace(plan, position=Position(plan.position.epoch), epochs_needed=passes)
    skips_data = not args.ignore_data_skip
    rereads, new_draws = workers_draws(loader, saved, plan.position, exact) if skips_data else (False, None)
    return Resumption(saved, plan, shape, skips_data, has_optimizer, doubts, rereads, new_draws, knows_row)


def _new_seed(saved: dict[str, Any], args: Any) -> Iterator[str]:
    now = args.seed if args.data_seed is None else args.data_seed
    if (before := saved.get("data_seed", saved.get("seed", now))) != now:
        yield f"the seed was {before} and is now {now}, so rows of this epoch may repeat or be missed"


def _unsaved_state(args: Any, position: Position) -> Iterator[str]:
    if "layerwise" in facts.optimizer_name(args):
        yield "a checkpoint does not hold the state of a layer-wise optimizer"
    # trl's online trainers train on each set of completions for this many batches.
    per_generation = getattr(args, "steps_per_generation", None)
    if per_generation and position.batches % (per_generation * getattr(args, "num_iterations", 1)):
        yield "a checkpoint does not hold the completions that were in use, so new ones are generated"
