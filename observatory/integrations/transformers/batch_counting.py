"""Counts the micro-batches that Trainer's loop really fetches. A fetch is also where a step starts."""

from dataclasses import dataclass
from typing import Any

from observatory.core.patching import Call
from observatory.engine.order import Stage
from observatory.integrations.transformers.plugin import TrainerPlugin


@dataclass
class Fetches:
    """Shared while the batches are counted, so that `steps.tracker` can be relied on."""

    loader: Any = None  # the one of accelerate's that the epoch is read from

    @property
    def has_more(self) -> bool | None:
        """accelerate's loaders read one batch ahead, so they know. Others do not."""
        return None if self.loader is None else not self.loader.end_of_dataloader


class BatchCounting(TrainerPlugin):
    title = "Counting the batches"

    def on_attach(self) -> None:
        self._fetches = self.share(Fetches())
        self.wrap(Stage.FETCH, self._fetch)

    def on_epoch_start(self) -> None:
        self._fetches.loader = None

    def _fetch(self, call: Call, iterator: Any, count: int) -> Any:
        if not self.steps.has_started:
            return call(iterator, count)
        tracker, timeline = self.steps.tracker, self.run.timeline
        if tracker.epoch_is_over:
            result = call(iterator, count)
            if result[0]:  # the data went on past its promised length
                self.loop.start_step()
        else:
            self.loop.start_step()
            timeline.enter("data")
            result = call(iterator, count)
            timeline.enter("other")
        if not tracker.exhausted:
            if self._fetches.loader is None:
                self._find_loader()
            tracker.fetch(len(result[0]), len(result[0]) < count or self._fetches.has_more is False)
        return result

    def _find_loader(self) -> None:
        """After a resume the loop reads from a copy of its loader. The list is shared with any other Trainer."""
        own = self.trainer.callback_handler.train_dataloader
        if hasattr(own, "end_of_dataloader"):
            reading = reversed(self.trainer.accelerator.gradient_state.dataloader_references)
            self._fetches.loader = next(
                (each for each in reading if getattr(each, "dataset", None) is own.dataset), None
            )
