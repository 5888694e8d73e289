"""Out-of-memory errors on the way of a batch to the device."""

import itertools
from collections.abc import Iterator
from typing import Any

from observatory.core.findings import Repeats
from observatory.core.oom import is_oom
from observatory.core.patching import Call
from observatory.distributed import ranks
from observatory.engine.order import Stage
from observatory.memory.failure import Failure
from observatory.memory.plugin import MemoryPlugin
from observatory.memory.retry import until_it_fits
from observatory.memory.training_remedies import TrainingRemedies

_END = object()
_RECLAIMED = "the memory that was reclaimed"
_ON_HOST = "each batch left on the host until its turn"
_Tried = list[tuple[Failure, str]]  # each failure, with the means that followed it


class BatchTransfer(MemoryPlugin):
    title = "Recovering a batch's transfer"
    in_evaluation = True

    def on_attach(self) -> None:
        self._repeats = Repeats()
        self._waits_on_host = False
        if self.settings.allows("replay") and self.loop.device.type != "cpu":
            # The error must not leave this stage: the loader is a generator, and would be finished by it.
            self.wrap(Stage.MOVE_BATCH, self._move_batch)
            if self.run.info.kind == "train":
                self.wrap(Stage.FETCH, self._fetch)

    def _move_batch(self, call: Call, batch: Any, /, *args: Any, **kwargs: Any) -> Any:
        tried: _Tried = []

        def make_room(error: Exception) -> bool:
            failure = self.failure_of(error, "data")
            if self._make_room(failure, tried):
                return True
            self._waits_on_host = self.loop.strategy.is_alone  # on several ranks it may be about to be broadcast
            tried.append((failure, _ON_HOST))
            return self._waits_on_host

        moved = until_it_fits(lambda: batch if self._waits_on_host else call(batch, *args, **kwargs), make_room)
        self._report(tried)
        return moved

    def _fetch(self, call: Call, iterator: Iterator[Any], count: int) -> Any:
        """Counting the labels of a step's micro-batches allocates too."""
        tried: _Tried = []
        fetched: list[Any] = []
        collectives: int | None = None  # so far, while the loop has control and not its loader

        def noting() -> Iterator[Any]:
            nonlocal collectives
            while True:
                collectives = None
                batch = next(iterator, _END)
                collectives = ranks.collectives_so_far()
                if batch is _END:
                    return
                fetched.append(batch)
                yield batch

        batches, *rest = until_it_fits(
            lambda: call(itertools.chain(list(fetched), noting()), count),
            lambda error: self._make_room(self.failure_of(error, "data"), tried),
            is_retried=lambda error: is_oom(error) and collectives == ranks.collectives_so_far(),
        )
        self._report(tried)
        # Those that did fit would leave no room for the others' turn.
        return (self.loop.to_host(batches) if self._waits_on_host else batches, *rest)

    def _make_room(self, failure: Failure, tried: _Tried) -> bool:
        remedies = self.find(TrainingRemedies)
        remedy = remedies.prevent(failure) if tried and remedies else None
        if tried and not remedy:
            return False
        tried.append((failure, remedy.describe() if remedy else _RECLAIMED))
        self.gauges.reclaim()
        return True

    def _report(self, tried: _Tried) -> None:
        if tried and self._repeats.speaks():
            failure, means = tried[-1]
            self.report(
                "oom-recovered",
                self.what_happened(failure),
                f"Went on with {means}. The results are unaffected.",
                advice=self.advice_for(failure),
                corrected=True,
                phase="data",
                exact=True,
            )
