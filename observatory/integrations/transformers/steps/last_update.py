"""Sees that the last micro-batches of each epoch are fetched, and become an update."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from observatory.core.patching import Call
from observatory.core.text import counted
from observatory.engine.order import Stage
from observatory.integrations.accelerate.dataloader import DataloaderInfo
from observatory.integrations.transformers.plugin import TrainerPlugin
from observatory.integrations.transformers.steps.step_plan import StepPlan


class _IdleBatch(dict[str, Any]):
    """A micro-batch that does nothing but advance the loop's counter."""


class _ShortStep(list[Any]):
    """The loop iterates over this, so we see whether it has updated once it asks for more."""

    def __init__(self, batches: list[Any], afterwards: Iterator[Any]) -> None:
        super().__init__(batches)
        self._afterwards = afterwards

    def __iter__(self) -> Iterator[Any]:
        yield from super().__iter__()
        yield from self._afterwards


class LastUpdate(TrainerPlugin):
    title = "Completing the last update of an epoch"

    def on_attach(self) -> None:
        if self.trainer.args.gradient_accumulation_steps > 1:  # a resume relies on this plugin, so it fails before one
            self.loop.hook(Stage.MICRO_BATCH)

    def on_train_start(self) -> None:
        self._is_idling = self._has_run = False
        self._asked_beyond = 0  # batches that the loop has asked for in this epoch, less those that it got
        if self.loop.plan is None:
            return
        self.wrap(Stage.FETCH, self._fetch, self.train_patches)
        if self.steps.tracker.config.accumulation > 1:  # else no step can be short
            self.wrap(Stage.MICRO_BATCH, self._micro_batch, self.train_patches)
            self.wrap(Stage.MICRO_BATCH_CALLBACKS, lambda call: None if self._is_idling else call(), self.train_patches)

    def on_epoch_start(self) -> None:
        self._asked_beyond = -self.steps.tracker.fetched

    def _fetch(self, call: Call, iterator: Any, asked: int) -> Any:
        tracker, plan, self._has_run = self.steps.tracker, self.find(StepPlan), False
        accumulation, promised = tracker.config.accumulation, tracker.promised_in_epoch
        # With one micro-batch a step, all that can go wrong is a fetch past the end.
        is_plain = accumulation == 1 and not tracker.epoch_is_over
        if is_plain or plan is None or self.trainer.args.gradient_accumulation_steps != accumulation:
            return call(iterator, asked)
        right = 0 if promised is not None and tracker.exhausted else asked
        if promised is not None and not tracker.exhausted:
            right = max(min(accumulation, promised - tracker.fetched), 0)
            if asked < right:
                self.loop.start_step()
                self._name(plan, f"Trainer would not read the last {counted(right - asked, 'batch', 'batches')}")
            if tracker.fetched + right >= promised and self._loop_reads_to_the_end(asked):
                right += 1  # a sampler may move on to its next epoch only when it is found empty
        batches, *rest = call(iterator, right if plan.corrects else asked)
        self._asked_beyond += asked - len(batches)
        if 0 < len(batches) < accumulation:
            batches = _ShortStep(batches, self._idle_until_update(plan, batches[-1], len(batches), tracker.updates))
        return (batches, *rest)

    def _loop_reads_to_the_end(self, asked: int) -> bool:
        """Older releases ask for more than an epoch has. accelerate's loaders find the end by themselves."""
        tracker, loader = self.steps.tracker, DataloaderInfo(self.trainer.callback_handler.train_dataloader)
        is_past_the_end = tracker.fetched + self._asked_beyond + asked > (tracker.promised or 0)
        return is_past_the_end and not (loader.prepared or loader.is_stream)

    def _idle_until_update(self, plan: StepPlan, like: Any, length: int, updates: int) -> Iterator[Any]:
        """The loop updates on every multiple of the accumulation, so it is walked to the next one."""
        tracker = self.steps.tracker
        if not self._has_run or tracker.updates > updates:  # someone else is iterating, or all is well
            return
        idle = self.guarded(self._idle_batch, plan, like, length)
        for _ in range(tracker.config.accumulation - length if idle is not None and plan.corrects else 0):
            if tracker.updates == updates and self.is_on:
                yield idle

    def _idle_batch(self, plan: StepPlan, like: Any, length: int) -> _IdleBatch:
        self._name(plan, f"Trainer would make no update of the last {counted(length, 'batch', 'batches')}")
        items = like.items() if isinstance(like, Mapping) else ()
        return _IdleBatch({name: held[:0] if torch.is_tensor(held) and held.dim() else held for name, held in items})

    def _micro_batch(self, call: Call, batch: Any) -> Any:
        self._has_run, self._is_idling = True, isinstance(batch, _IdleBatch)
        return torch.zeros((), device=self.loop.device) if self._is_idling else call(batch)

    def _name(self, plan: StepPlan, fault: str) -> None:
        tracker = self.steps.tracker
        is_resumed = tracker.position.epoch == plan.resumed_epoch  # then the loop may be blameless
        if self.first_time("resumed" if is_resumed else "dropped"):
            self.report(
                "last-window-dropped",
                f"{fault} of epoch {tracker.position.epoch + 1}, at gradient_accumulation_steps="
                f"{tracker.config.accumulation}.",
                "The last batches of each epoch are read, and are an update." if plan.corrects else plan.why_not(),
                severity="info" if is_resumed else None,
                corrected=plan.corrects,
                epoch=tracker.position.epoch + 1,
                batches_per_epoch=tracker.promised,
            )
