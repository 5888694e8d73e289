"""Where a run goes on from a checkpoint, perhaps in another shape."""

import math
from dataclasses import dataclass, replace

from observatory.core.batch_config import BatchConfig, ceil_div
from observatory.engine.epoch_tracker import Position


@dataclass(frozen=True)
class Progress:
    """How far a checkpoint had come."""

    step: int  # updates really made
    schedule_step: int  # differs from `step` once a run has changed its shape
    schedule_length: int
    shape: BatchConfig
    position: Position
    batches_per_pass: int | None


@dataclass(frozen=True)
class Continuation:
    position: Position
    schedule_step: int
    last_step: int
    epochs_needed: int | None


def continue_from(
    saved: Progress, shape: BatchConfig, batches: int | None, rows: int | None, total: int, by_epochs: bool
) -> Continuation:
    """The step goes on counting updates, so checkpoints keep their order. The schedule keeps its share of the work.

    `batches` and `rows` are those of one epoch now, and `total` the updates of a whole run in the new shape.
    """
    position = saved.position
    if (shape.batch, shape.world) != (saved.shape.batch, saved.shape.world):
        position = Position(position.epoch, rows=position.rows_in_epoch(saved.shape))
    left = None
    if batches is not None:
        left = shape.batches_for(rows - position.rows) if position.rows and rows is not None else batches
        left -= position.batches
        if left <= 0:
            position, left = Position(position.epoch + 1), batches
    schedule_step = saved.schedule_step
    if shape != saved.shape or batches != saved.batches_per_pass:
        if by_epochs and batches is not None and left is not None:
            schedule_step = (position.epoch + 1) * shape.updates_for(batches) - shape.updates_for(left)
        elif _same_work(saved, shape, total):
            schedule_step = round(saved.schedule_step * total / saved.schedule_length)
    updates_left = max(total - schedule_step, 0)
    passes = None
    if batches and left is not None:
        passes = 1 + ceil_div(max(updates_left - shape.updates_for(left), 0), shape.updates_for(batches))
    return Continuation(position, schedule_step, saved.step + updates_left, passes)


def at_same_share(saved: Progress, shape: BatchConfig, batches: int | None, rows: int | None) -> Progress | None:
    """Where the rows of an epoch have changed along with the shape, as GRPO's do. None where they have not."""
    before = saved.batches_per_pass
    if shape == saved.shape or not batches or not before or (rows and saved.shape.batches_for(rows) == before):
        return None
    if batches == before and shape.rows_per_batch == saved.shape.rows_per_batch:
        return None
    done = saved.position.rows_in_epoch(saved.shape) * batches // (before * saved.shape.rows_per_batch)
    position = Position(saved.position.epoch, done - done % shape.accumulation)
    shape_then = replace(saved.shape, batch=shape.batch, world=shape.world)
    return replace(saved, position=position, shape=shape_then, batches_per_pass=None)


def position_from_epoch(epoch: float, batches_per_pass: int) -> Position | None:
    """Trainer logs the pass plus the share of its batches. None if `epoch` is no such number."""
    whole = math.floor(epoch)
    batches = (epoch - whole) * batches_per_pass
    return Position(whole, round(batches)) if abs(batches - round(batches)) < 1e-3 else None


def step_fits_position(saved: Progress) -> bool:
    """Whether the step is that of the place, with or without the short last step of each epoch."""
    batches, position, shape = saved.batches_per_pass, saved.position, saved.shape
    if batches is None:
        return True
    least = position.epoch * (batches // shape.accumulation) + position.batches // shape.accumulation
    return least <= saved.step <= position.epoch * shape.updates_for(batches) + shape.updates_for(position.batches)


def _same_work(saved: Progress, shape: BatchConfig, total: int) -> bool:
    """Whether max_steps was changed along with the shape, so as to cover the same rows."""
    before, now = saved.schedule_length * saved.shape.rows_per_update, total * shape.rows_per_update
    return abs(before - now) < max(saved.shape.rows_per_update, shape.rows_per_update)
