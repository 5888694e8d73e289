"""Keeps the ledger from what the loop really fetches. A fetch is also where a step begins."""

from typing import Any

from observatory.core.patching import Call
from observatory.integrations.transformers.part import Part


class Bookkeeper(Part):
    title = "The ledger"
    depth = 40

    def attach(self) -> None:
        self._loader: Any = None
        self._timeline = self.session.run.timeline
        self.patches.wrap(self.trainer, "get_batch_samples", self._get_batch_samples, takes=2)

    def begin_pass(self) -> None:
        self.session.ledger.begin_pass()
        self._loader = None

    def more_to_come(self) -> bool | None:
        """accelerate's loaders read one batch ahead, so they know. Others do not."""
        return None if self._loader is None else not self._loader.end_of_dataloader

    def _get_batch_samples(self, call: Call, epoch_iterator: Any, num_batches: int, *args: Any, **kwargs: Any) -> Any:
        session = self.session
        if not session.began:
            return call(epoch_iterator, num_batches, *args, **kwargs)
        if (ledger := session.ledger).pass_is_over:
            result = call(epoch_iterator, num_batches, *args, **kwargs)
            if result[0]:  # the data went on past its promised length
                session.boundary()
        else:
            session.boundary()
            self._timeline.enter("data")
            result = call(epoch_iterator, num_batches, *args, **kwargs)
            self._timeline.enter("other")
        if not ledger.exhausted:
            if self._loader is None:
                session.guarded(self, self._find_loader)
            got = len(result[0])
            ledger.fetch(got, got < num_batches or (self._loader is not None and self._loader.end_of_dataloader))
        return result

    def _find_loader(self) -> None:
        """After a resume the loop reads from a copy of its loader. The list is shared with any other Trainer."""
        own = self.trainer.callback_handler.train_dataloader
        if hasattr(own, "end_of_dataloader"):
            reading = reversed(self.trainer.accelerator.gradient_state.dataloader_references)
            self._loader = next((each for each in reading if getattr(each, "dataset", None) is own.dataset), None)
