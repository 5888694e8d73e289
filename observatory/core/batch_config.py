"""How many updates a run's arguments promise."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class BatchConfig:
    """The batch size, gradient accumulation and world size, which turn rows into optimizer steps."""

    batch: int  # rows of one process's micro-batch; under nn.DataParallel, of all its devices
    accumulation: int
    world: int = 1  # processes that each fetch rows of their own
    drop_last: bool = False

    @property
    def rows_per_batch(self) -> int:
        return self.batch * self.world

    @property
    def rows_per_update(self) -> int:
        return self.rows_per_batch * self.accumulation

    def batches_for(self, rows: int) -> int:
        return rows // self.rows_per_batch if self.drop_last else ceil_div(rows, self.rows_per_batch)

    def updates_for(self, batches: int) -> int:
        """The last update may have fewer micro-batches."""
        return ceil_div(batches, self.accumulation)


def ceil_div(amount: int, size: int) -> int:
    return -(-amount // size)


def promised_updates(shape: BatchConfig, batches: int, epochs: float) -> int:
    return math.ceil(epochs * max(shape.updates_for(batches), 1))


def is_rounded_down(planned: int, shape: BatchConfig, batches: int, epochs: float) -> bool:
    """Whether a plan leaves out each epoch's last, shorter step. Any other difference is taken to be on purpose."""
    rounded_down = math.ceil(epochs * max(batches // shape.accumulation, 1))
    return planned == rounded_down != promised_updates(shape, batches, epochs)


def interval_steps(setting: float, total: int) -> int:
    """Below 1, `logging_steps`, `eval_steps` and `save_steps` are shares of the run."""
    return math.ceil(total * setting) if setting < 1 else int(setting)
