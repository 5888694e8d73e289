"""Out-of-memory errors on the way of a batch to the device."""

import itertools
from collections.abc import Iterator
from typing import Any

import accelerate.data_loader
from accelerate.utils import send_to_device

from observatory.core.findings import Repeats
from observatory.core.oom import is_oom
from observatory.core.patching import Call
from observatory.distributed import ranks
from observatory.integrations.transformers.memory.recovery import OomRecovery
from observatory.integrations.transformers.memory.scene import MemoryPart
from observatory.memory.failure import Failure


class BatchTransfer(MemoryPart):
    title = "Recovering a batch's transfer"
    depth = 5
    in_evaluation = True

    def attach(self) -> None:
        self._repeats = Repeats()
        self._waiting_on_host = False
        if self.settings.allows("replay") and self.trainer.args.device.type != "cpu":
            # The error must not leave this function: the loader is a generator, and would be finished by it.
            self.patches.wrap(accelerate.data_loader, "send_to_device", self._send_to_device, takes=2)
            if self.session.kind == "train":
                self.patches.wrap(self.trainer, "get_batch_samples", self._get_batch_samples, takes=2)

    def _send_to_device(self, call: Call, batch: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._waiting_on_host and self.session.is_on_this_thread():
            return batch
        failure, means = None, "the memory that was reclaimed"
        for attempt in itertools.count():
            try:
                moved = call(batch, *args, **kwargs)
                break
            except Exception as error:
                if not (is_oom(error) and self.session.is_on_this_thread()):
                    raise
                failure = self.failure_of(error, "data")
                recovery = self.session.part(OomRecovery)
                if attempt and (remedy := recovery and recovery.prevent(failure)):
                    means = remedy.describe()
                elif attempt:
                    if self.trainer.args.world_size > 1:  # it may be about to be broadcast
                        raise
                    moved, means = batch, "each batch left on the host until its turn"
                    self._waiting_on_host = True
                    break
            self.reclaim()
        if failure:
            self._report(failure, means)
        return moved

    def _get_batch_samples(self, call: Call, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        """Counting the labels of a window allocates too."""
        fetched: list[Any] = []
        counting, collectives = False, 0

        def noting() -> Iterator[Any]:
            nonlocal counting, collectives
            while True:
                counting = False
                batch = next(epoch_iterator, _END)
                counting, collectives = True, ranks.collectives_so_far()
                if batch is _END:
                    return
                fetched.append(batch)
                yield batch

        failure, means, source = None, "the memory that was reclaimed", noting()
        while True:
            try:
                batches, *rest = call(source, *args, **kwargs)
                break
            except Exception as error:
                if not (is_oom(error) and counting and collectives == ranks.collectives_so_far()):
                    raise
                is_first, failure = failure is None, self.failure_of(error, "data")
                if not is_first:
                    recovery = self.session.part(OomRecovery)
                    if not (remedy := recovery and recovery.prevent(failure)):
                        raise
                    means = remedy.describe()
            self.reclaim()
            source = itertools.chain(list(fetched), noting())
        if failure:
            self._report(failure, means)
        # Those that did fit would leave no room for the others' turn.
        return (send_to_device(batches, "cpu") if self._waiting_on_host else batches, *rest)

    def _report(self, failure: Failure, means: str) -> None:
        if self._repeats.speaks():
            action = f"Went on with {means}. The results are unaffected."
            self.say(
                "oom-recovered",
                self.what_happened(failure),
                action,
                advice=self.advice_for(failure),
                corrected=True,
                phase="data",
                exact=True,
            )


_END = object()
