"""Rows that each worker, or each rank, yields again."""

import json
from typing import Any

from observatory.core.patching import Call, Patches
from observatory.data.checks.check import UNCHANGED, DataCheck
from observatory.data.checks.fingerprints import fingerprints
from observatory.distributed import ranks
from observatory.engine.rows import HostBatch
from observatory.probes.batches import rows_of

_LEAST, _LEAST_SHARE = 16, 1 / 8
_MOST_BATCHES, _MOST_ROWS = 256, 16_384
_MOST_STEPS = 64  # in which the ranks' rows are compared


class Overlap:
    """Duplicates in the data, and draws with replacement, also repeat within one reader. A missing split does not."""

    def __init__(self, readers: int) -> None:
        self._others, self._readers = readers - 1, dict[int, int]()  # a bit for each that has yielded the row
        self.rows = self.across = self._within = 0

    def add(self, reader: int, rows: list[int]) -> None:
        for row in rows:
            earlier = self._readers.get(row, 0)
            self._readers[row] = earlier | 1 << reader
            self._within += earlier >> reader & 1
            self.across += bool(earlier) and not earlier >> reader & 1
        self.rows += len(rows)

    @property
    def is_proven(self) -> bool:
        return self.across >= max(self._others * max(_LEAST, 4 * self._within), _LEAST_SHARE * self.rows)


class RepeatsOfWorkers(DataCheck):
    title = "Comparing the workers' rows"
    _overlap: Overlap | None = None
    _batches = 0

    def on_batch(self, batch: HostBatch) -> None:
        workers = batch.source.workers
        overlap = self._overlap = self._overlap or Overlap(workers)
        if batch.worker is None or batch.position < self._batches or self._batches > _MOST_BATCHES:
            self.finish()  # a further epoch may deal the rows out anew
            return
        self._batches += 1
        overlap.add(batch.worker, fingerprints(batch.data))
        if overlap.is_proven or overlap.rows > _MOST_ROWS:
            self.finish()
        if overlap.is_proven:
            self.report(
                "rows-repeated",
                f"{overlap.across} of {overlap.rows} rows had already come from another of the loader's {workers} "
                f"workers. Each worker reads the whole stream, so an epoch holds each row {workers} times.",
                UNCHANGED,
                advice="Split the stream by torch.utils.data.get_worker_info() in its __iter__, or use one worker. If "
                "it draws its rows, seed each worker differently.",
                between="workers",
                copies=workers,
            )


class RepeatsOfRanks(DataCheck):
    """The last rank leaves its fingerprints in the store, and the first compares them with its own."""

    title = "Comparing the ranks' rows"

    def on_attach(self) -> None:
        super().on_attach()
        self._overlap, self._watching = Overlap(2), Patches()
        self.patches.on_undo(self._watching.undo)
        self._batches = self._compared = self._steps = self._batch_rows = self._model_rows = 0

    def on_train_start(self) -> None:
        strategy = self.loop.strategy
        # Only under DDP is each rank meant to have other rows. Tensor and context parallelism share them.
        if not strategy.reduces_in_backward or strategy.is_alone or 0 < strategy.rank < strategy.world_size - 1:
            self.finish()
        if strategy.rank or not self.is_listening:
            self.mute("on_step_end")

    def on_batch(self, batch: HostBatch) -> None:
        is_first_epoch = batch.position >= self._batches
        if batch.source.is_split or not is_first_epoch or self._batches >= _MOST_STEPS:
            self.finish()
            return
        rows = fingerprints(batch.data)[: _MOST_ROWS // _MOST_STEPS]
        if self.loop.strategy.rank:
            ranks.agree(self._key(self._batches), json.dumps(rows))
        else:
            self._overlap.add(0, rows)
        if not (self._batches or self.loop.strategy.rank):
            self._batch_rows = rows_of(batch.data) or 0
            self._watching.hook(self.loop.wrapped_model, "forward", self._first_forward)
        self._batches += 1

    def _first_forward(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        rows: int | None = self.guarded(rows_of, [*args, kwargs])
        self._model_rows = rows or 0
        self._watching.undo()
        return call(*args, **kwargs)

    def on_step_end(self) -> None:
        """The step has had a collective, so the other rank has left the fingerprints of its batches."""
        self._steps += 1
        if self._steps == 1 and not self._model_rows:  # the first batch may be shown after its forward pass
            return
        self._watching.undo()
        while self._compared < self._batches and (theirs := ranks.look_up(self._key(self._compared))):
            self._overlap.add(1, json.loads(theirs))
            self._compared += 1
        takes_a_part = self._model_rows < self._batch_rows  # the script itself may split each batch
        if takes_a_part or self._overlap.is_proven or not self.is_listening or self._steps >= _MOST_STEPS:
            self.finish()
            self.mute("on_step_end")
        if self._overlap.is_proven and not takes_a_part:
            world = self.loop.strategy.world_size
            self.report(
                "rows-repeated",
                f"Ranks 0 and {world - 1} have {self._overlap.across} of their first rows in common. Each rank reads "
                f"all the data, so an epoch holds each row {world} times.",
                UNCHANGED,
                advice="Give the loader a DistributedSampler, pass it through accelerator.prepare(), or split a stream "
                "by rank.",
                between="ranks",
                copies=world,
            )

    def _key(self, batch: int) -> str:
        return f"rows/{self.run.info.id}/{batch}"
