"""Works out from a checkpoint where this run must go on, and what about that is in doubt."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from observatory.core.batch_config import BatchConfig, ceil_div
from observatory.data.continuation import Continuation, at_same_share, continue_from, step_fits_position
from observatory.engine.progress import DataProgress, Position
from observatory.integrations.transformers import adapter
from observatory.integrations.transformers.accounting import bookmark
from observatory.integrations.transformers.accounting.bookmark import DataloaderState
from observatory.integrations.transformers.accounting.checkpoint_files import (
    STATE,
    has_optimizer_files,
    saved_arguments,
)
from observatory.integrations.transformers.accounting.fast_forward import can_skip_rows
from observatory.integrations.transformers.accounting.loader import Loader
from observatory.integrations.transformers.accounting.stock_checkpoint import infer_bookmark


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
        return f"row {position.rows_in_pass(self.shape)} of epoch {position.epoch + 1}"

    @property
    def stopped_at(self) -> str:
        position, shape = self.saved.progress.position, self.saved.progress.shape
        row = f"at row {position.rows_in_pass(shape)} of" if self.knows_row else "in"
        return f"{row} epoch {position.epoch + 1}"

    def agrees_with(self, trainers: Position, trainers_total: int) -> bool:
        """Whether Trainer, left alone, goes on at the same row and on the same schedule."""
        if self.is_finished:
            return self.step >= trainers_total
        same_row = self.place(trainers) == self.place(self.plan.position) or not self.skips_data
        return same_row and self.plan.schedule_step == self.step


def work_out(
    trainer: Any, folder: Path, loader: Loader, ledger: DataProgress, total: int, exact: bool
) -> Resumption | None:
    """None if the checkpoint does not tell, or the loader is of a kind that we cannot move."""
    args, shape = trainer.args, ledger.shape
    # The Trainer's own copy may have this run's length by now.
    state = type(trainer.state).load_from_json(str(folder / STATE))
    saved = bookmark.read(folder, args.process_index, args.world_size, state)
    saved = saved or infer_bookmark(trainer, folder, state, ledger, loader)
    if saved is None or not loader.is_known:
        return None
    progress, doubts = saved.progress, []
    resized = (shape.batch, shape.world) != (progress.shape.batch, progress.shape.world)
    rows = 0 if args.ignore_data_skip else progress.position.rows_in_pass(progress.shape)
    has_new_data = saved.data not in (data := loader.describe_data(), None)
    knows_row = saved.ours or step_fits_position(progress)
    if rows and not has_new_data and (moved := at_same_share(progress, shape, ledger.promised, ledger.pass_rows)):
        doubts.append("a pass has other rows in this shape, so it goes on at the same share, and some may repeat")
        progress = moved
    elif rows and (resized or progress.position.rows) and not can_skip_rows(loader, shape):
        cause = "the batch size" if shape.world == progress.shape.world else "the number of ranks"
        doubts.append(f"this loader's order depends on {cause}, so rows of this pass may repeat or be missed")
        progress = replace(
            progress,
            position=Position(progress.position.epoch, rows // shape.rows_per_batch),
            shape=replace(progress.shape, batch=shape.batch, world=shape.world),
            batches_per_pass=None,
        )
    elif rows and not saved.pass_start and not loader.order_is_seeded:
        doubts.append("the checkpoint does not tell the order of this pass, so its rows may repeat or be missed")
    if rows and has_new_data:
        if not doubts or shape.world == saved.progress.shape.world:  # a rank's share of the shards changes with it
            doubts.append(f"the data was {saved.data:.200} and is now {data:.200}, so rows may repeat or be missed")
        saved = replace(saved, stream_state=None)
    elif rows and not resized and progress.batches_per_pass not in (ledger.promised, None):
        doubts.append(f"a pass had {progress.batches_per_pass} batches and now has {ledger.promised}")
    elif rows and not knows_row:
        doubts.append("the checkpoint's step and epoch do not fit this dataset, so the row is a guess from the epoch")
    if not (saved.ours or args.ignore_data_skip) and progress.position.epoch and loader.reads_own_shards(shape.world):
        doubts.append("the checkpoint tells only the place of rank 0, and one with other shards may have had another")
    if rows and loader.follows_trainers_seed:
        doubts += _new_seed(saved_arguments(folder), args)
    plan = continue_from(progress, shape, ledger.promised, ledger.pass_rows, total, args.max_steps <= 0)
    has_optimizer = adapter.overrides(trainer, "_load_optimizer_and_scheduler") or has_optimizer_files(folder)
    if not has_optimizer:
        doubts.append("the checkpoint has no optimizer or scheduler, as with save_only_model, so they are built anew")
    doubts += _unsaved_state(args, plan.position)
    if args.ignore_data_skip:
        passes = ledger.promised and ceil_div(plan.last_step - progress.step, shape.updates_for(ledger.promised))
        plan = replace(plan, position=Position(plan.position.epoch), passes_needed=passes)
    resumption = Resumption(saved, plan, shape, not args.ignore_data_skip, has_optimizer, doubts, knows_row=knows_row)
    return _with_workers(resumption, loader, exact) if loader.workers and not args.ignore_data_skip else resumption


def _with_workers(resumption: Resumption, loader: Loader, exact: bool) -> Resumption:
    """Their generators cannot be saved. Only running the user's code could tell whether they draw at all."""
    position, saved = resumption.plan.position, resumption.saved
    if loader.base.persistent_workers and position.epoch:
        return replace(resumption, new_draws="Persistent workers cannot be taken back to their random state.")
    if loader.is_stream or position.is_start:  # a stream is read again in any case
        return resumption
    if not (saved.ours and saved.pass_start and position.batches):
        return replace(resumption, new_draws="The checkpoint does not tell the workers' random state.")
    if exact:
        return replace(resumption, rereads=True)
    return replace(resumption, new_draws="exact=True draws the same ones, by loading the epoch's earlier rows again.")


def _new_seed(saved: dict[str, Any], args: Any) -> Iterator[str]:
    now = args.seed if args.data_seed is None else args.data_seed
    if (before := saved.get("data_seed", saved.get("seed", now))) != now:
        yield f"the seed was {before} and is now {now}, so rows of this pass may repeat or be missed"


def _unsaved_state(args: Any, position: Position) -> Iterator[str]:
    if "layerwise" in adapter.optimizer_name(args):
        yield "a checkpoint does not hold the state of a layer-wise optimizer"
    # trl's online trainers train on each set of completions for this many batches.
    per_generation = getattr(args, "steps_per_generation", None)
    if per_generation and position.batches % (per_generation * getattr(args, "num_iterations", 1)):
        yield "a checkpoint does not hold the completions that were in use, so new ones are generated"
