"""Sees that the last window of each pass is fetched whole, and applied."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from observatory.core import signatures
from observatory.core.patching import Call
from observatory.core.text import counted
from observatory.integrations.transformers.accounting.loader import Loader
from observatory.integrations.transformers.accounting.steps import StepAccounting
from observatory.integrations.transformers.part import Part


class _IdleBatch(dict[str, Any]):
    """A micro-step that does nothing but advance the loop's counter."""


class _ShortWindow(list[Any]):
    """The loop iterates over this, so we see whether it has updated once it asks for more."""

    def __init__(self, batches: list[Any], afterwards: Iterator[Any]) -> None:
        super().__init__(batches)
        self._afterwards = afterwards

    def __iter__(self) -> Iterator[Any]:
        yield from super().__iter__()
        yield from self._afterwards


class WholeWindows(Part):
    title = "Completing the last window"
    depth = 75

    def attach(self) -> None:
        self._idling = False
        self._asked_beyond = 0  # batches that the loop has asked for in this pass, less those that the ledger has
        self._started = False
        self._around_fetch = signatures.fitted(self.trainer, "get_batch_samples", self._get_batch_samples, takes=2)
        self.patches.hook(self.trainer, "get_batch_samples", self._around_fetch)
        self.patches.wrap(self.trainer, "training_step", self._training_step, takes=2)
        self.patches.wrap(self.trainer.callback_handler, "on_substep_end", self._on_substep_end, takes=3)

    def begin(self) -> None:
        if self.session.ledger.shape.accumulation == 1:  # no window can be short
            self.patches.undo()
            self.session.stop_telling(self, "step_end")
        else:
            self.session.stop_telling(self, "recount")

    def begin_pass(self) -> None:
        self._asked_beyond = -self.session.ledger.fetched
        if self.session.ledger.shape.accumulation == 1:
            self.recount()

    def recount(self) -> None:
        """With windows of one batch, all that can go wrong is a fetch past the end."""
        self.patches.undo()
        if self.session.ledger.pass_is_over:
            self.patches.hook(self.trainer, "get_batch_samples", self._around_fetch)

    def _get_batch_samples(self, call: Call, epoch_iterator: Any, num_batches: int, *args: Any, **kwargs: Any) -> Any:
        if self.session.loop is None:
            return call(epoch_iterator, num_batches, *args, **kwargs)
        ledger = self.session.ledger
        accumulation, promised = ledger.shape.accumulation, ledger.promised_in_pass
        if (steps := self.session.part(StepAccounting)) is None or steps.notice_new_accumulation():
            return call(epoch_iterator, num_batches, *args, **kwargs)
        right = 0 if promised is not None and ledger.exhausted else num_batches
        if promised is not None and not ledger.exhausted:
            right = max(min(accumulation, promised - ledger.fetched), 0)
            if num_batches < right:
                self.session.boundary()
                self._name(
                    steps, f"Trainer would leave the last {counted(right - num_batches, 'batch', 'batches')} unread"
                )
            if ledger.fetched + right >= promised and self._loop_reads_to_the_end(num_batches):
                right += 1  # a sampler may move on to its next epoch only when it is found empty
        batches, *rest = call(epoch_iterator, right if steps.corrects else num_batches, *args, **kwargs)
        self._asked_beyond += num_batches - len(batches)
        if 0 < len(batches) < accumulation:
            batches = _ShortWindow(batches, self._idle_until_update(steps, batches[-1], len(batches), ledger.updates))
        return (batches, *rest)

    def _loop_reads_to_the_end(self, asked: int) -> bool:
        """Older releases ask for more than a pass has. accelerate's loaders find the end by themselves."""
        ledger, loader = self.session.ledger, Loader(self.trainer.callback_handler.train_dataloader)
        is_past_the_end = ledger.fetched + self._asked_beyond + asked > (ledger.promised or 0)
        return is_past_the_end and not (loader.prepared or loader.is_stream)

    def _idle_until_update(self, steps: StepAccounting, like: Any, length: int, updates: int) -> Iterator[Any]:
        """The loop updates on every multiple of the accumulation, so it is walked to the next one."""
        ledger = self.session.ledger
        if not self._started or ledger.updates > updates:  # someone else is iterating, or all is well
            return
        self._name(steps, f"Trainer would not apply a last window of {counted(length, 'batch', 'batches')}")
        idle = _IdleBatch(like if isinstance(like, Mapping) else {})
        idle.update(
            {name: value[:0] for name, value in idle.items() if isinstance(value, torch.Tensor) and value.dim()}
        )
        for _ in range(ledger.shape.accumulation - length if steps.corrects else 0):
            if ledger.updates == updates:
                yield idle

    def _training_step(self, call: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._started, self._idling = True, isinstance(inputs, _IdleBatch)
        if self._idling:
            return torch.zeros((), device=self.trainer.args.device)
        return call(model, inputs, *args, **kwargs)

    def _on_substep_end(self, call: Call, args: Any, state: Any, control: Any, *more: Any, **kwargs: Any) -> Any:
        return control if self._idling else call(args, state, control, *more, **kwargs)

    def step_end(self) -> None:
        self._started = False

    def _name(self, steps: StepAccounting, fault: str) -> None:
        ledger = self.session.ledger
        is_steered = ledger.position.epoch == steps.steered_pass  # then the loop may be blameless
        if self.first_time("steered" if is_steered else "dropped"):
            self.say(
                "last-window-dropped",
                f"{fault} of epoch {ledger.position.epoch + 1}, at gradient_accumulation_steps="
                f"{ledger.shape.accumulation}.",
                "The last window of each pass is read whole, and is an update." if steps.corrects else steps.why_not(),
                severity="info" if is_steered else None,
                corrected=steps.corrects,
                epoch=ledger.position.epoch + 1,
                batches_per_epoch=ledger.promised,
            )
