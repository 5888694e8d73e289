"""Data that is split by rank twice."""

import json
import zlib

from observatory.data.checks.check import UNCHANGED, DataCheck
from observatory.distributed import ranks
from observatory.integrations.torch.rows import shares


class DroppedRows(DataCheck):
    """The last rank leaves the marks of its data in the store, and the first compares them with its own."""

    title = "Checking the split between the ranks"
    _own: list[int] | None = None

    def on_before_backward(self) -> None:
        self.mute("on_before_backward")
        loader, rank, world = self.loop.train_loader, self.loop.strategy.rank, self.loop.strategy.world_size
        if world == 1 or 0 < rank < world - 1 or not (second := shares.splitter(loader)):
            return
        if earlier := shares.earlier_share(loader, rank, world):
            self._splitters, marks = (earlier[0], second), [zlib.crc32(repr(mark).encode()) for mark in earlier[1]]
            if rank:
                ranks.agree(self._key, json.dumps(marks))
            else:
                self._own = marks

    def on_step_end(self) -> None:
        """The step has had a collective, so the other rank has left its marks."""
        self.mute("on_step_end")
        own, self._own = self._own, None
        if own and (left := ranks.look_up(self._key)) and all(map(int.__ne__, own, json.loads(left))):
            world = self.loop.strategy.world_size
            self.report(
                "rows-dropped",
                f"The data is split by rank twice: by {self._splitters[0]}, and then by {self._splitters[1]}. Of "
                f"the rows that the first deals out, an epoch trains on about {1 / world:.0%}.",
                UNCHANGED,
                share_trained=1 / world,
            )

    @property
    def _key(self) -> str:
        return f"shares/{self.run.info.id}"
