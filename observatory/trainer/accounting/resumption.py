"""Works out from a checkpoint where this run must go on, and what about that is in doubt."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from observatory.accounting.ledger import Ledger, Position
from observatory.accounting.plan import Shape, ceil_div
from observatory.accounting.resume import Continuation, at_same_share, continue_from, step_fits_position
from observatory.trainer import adapter
from observatory.trainer.accounting import bookmark
from observatory.trainer.accounting.bookmark import Bookmark
from observatory.trainer.accounting.checkpoint_files import STATE, has_optimizer_files, saved_arguments
from observatory.trainer.accounting.fast_forward import can_skip_rows
from observatory.trainer.accounting.loader import Loader
from observatory.trainer.accounting.stock_checkpoint import infer_bookmark
from observatory.trainer.accounting.worker_draws import workers_draw_random


@dataclass(frozen=True)
class Resumption:
    saved: Bookmark
    plan: Continuation
    shape: Shape
    skips_data: bool
    has_optimizer: bool  # and the scheduler
    doubts: list[str] = field(default_factory=list)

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

    def agrees_with(self, trainers: Position, trainers_total: int) -> bool:
        """Whether Trainer, left alone, goes on at the same row and on the same schedule."""
        if self.is_finished:
            return self.step >= trainers_total
        same_row = self.place(trainers) == self.place(self.plan.position) or not self.skips_data
        return same_row and self.plan.schedule_step == self.step


def work_out(trainer: Any, folder: Path, loader: Loader, ledger: Ledger, total: int) -> Resumption | None:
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
    if rows and (moved := at_same_share(progress, shape, ledger.promised, ledger.pass_rows)):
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
    if rows and saved.data not in (data := loader.describe_data(), None):
        if not doubts or shape.world == saved.progress.shape.world:  # a rank's share of the shards changes with it
            doubts.append(f"the data was {saved.data:.200} and is now {data:.200}, so rows may repeat or be missed")
        saved = replace(saved, stream_state=None)
    elif rows and not resized and progress.batches_per_pass not in (ledger.promised, None):
        doubts.append(f"a pass had {progress.batches_per_pass} batches and now has {ledger.promised}")
    elif rows and not saved.ours and not step_fits_position(saved.progress):
        doubts.append("the checkpoint's step and epoch do not fit this dataset, so the row is a guess from the epoch")
    if not (saved.ours or args.ignore_data_skip) and progress.position.epoch and loader.reads_own_shards(shape.world):
        doubts.append("the checkpoint tells only the place of rank 0, and one with other shards may have had another")
    if rows and loader.follows_trainers_seed:
        doubts += _new_seed(saved_arguments(folder), args)
    plan = continue_from(progress, shape, ledger.promised, ledger.pass_rows, total, args.max_steps <= 0)
    kept_workers = loader.workers and loader.base.persistent_workers and not loader.is_stream
    if kept_workers and plan.position.epoch and not args.ignore_data_skip and workers_draw_random(loader.base):
        doubts.append("persistent workers draw random numbers, and their generators cannot be saved")
    has_optimizer = adapter.overrides(trainer, "_load_optimizer_and_scheduler") or has_optimizer_files(folder)
    if not has_optimizer:
        doubts.append("the checkpoint has no optimizer or scheduler, as with save_only_model, so they are built anew")
    doubts += _unsaved_state(args, plan.position)
    if args.ignore_data_skip:
        passes = ledger.promised and ceil_div(plan.last_step - progress.step, shape.updates_for(ledger.promised))
        plan = replace(plan, position=Position(plan.position.epoch), passes_needed=passes)
    return Resumption(saved, plan, shape, not args.ignore_data_skip, has_optimizer, doubts)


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
