"""Keeps track of where in the data a run stands, and writes that into each checkpoint."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from observatory.core import signatures
from observatory.core.patching import Call
from observatory.data.continuation import Progress
from observatory.engine.progress import Position
from observatory.integrations.transformers.accounting import bookmark
from observatory.integrations.transformers.accounting.bookmark import DataloaderState, EpochBegin, PassStart
from observatory.integrations.transformers.accounting.loader import Loader
from observatory.integrations.transformers.accounting.marks import ReadAhead
from observatory.integrations.transformers.bookkeeper import Bookkeeper
from observatory.integrations.transformers.part import Part
from observatory.snapshots.random_state import RandomState, capture_random


class Bookmarking(Part):
    title = "Noting the place in the data"
    depth = 78

    def attach(self) -> None:
        """A resume relies on this part before it has begun, so what can fail is tried now."""
        self._around_save = signatures.fitted(self.trainer, "_save_checkpoint", self._save_checkpoint, takes=2)

    def begin(self) -> None:
        trainer = self.trainer
        self.loader = Loader(trainer.callback_handler.train_dataloader)
        self._data = self.loader.describe_data()
        self.pass_start: PassStart | None = None
        self._epoch_begin: EpochBegin | None = None
        self._sampler_state: dict[str, Any] | None = None
        self.schedule_offset = 0  # how far the step is ahead of the schedule, after a change of shape
        self._epoch_closed = False
        self._at_stop: RandomState | None = None
        self._generators_then: dict[str, Any] = {}  # the data's, at the latest boundary or at the stop
        session = self.session
        patches = self.loop_patches if session.loop and self.settings.allows("resume") else None
        self.read_ahead = ReadAhead(self.loader, session.ledger, session.run.timeline, patches)
        if patches:
            patches.hook(trainer, "_save_checkpoint", self._around_save)
            patches.wrap(trainer.callback_handler, "on_epoch_begin", self._on_epoch_begin)
        if not (patches and self.loader.data_generators):
            session.stop_telling(self, "boundary")

    def boundary(self) -> None:
        self._note_generators()

    def _note_generators(self) -> None:
        self._generators_then = self.loader.data_generators.states()

    def _on_epoch_begin(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self.session.guarded(self, self._note_epoch_begin)
        return call(*args, **kwargs)

    def _note_epoch_begin(self) -> None:
        self._epoch_begin = EpochBegin(capture_random(), self.loader.data_generators.states())

    def begin_pass(self) -> None:
        self._epoch_closed = False
        self.note_pass_start()

    def note_pass_start(self) -> None:
        """Unknown where Trainer itself has resumed in the middle of the pass."""
        ledger = self.session.ledger
        window = getattr(self.loader.length_grouper, "batch_size", 0)
        self.pass_start = PassStart(capture_random(), window) if ledger.position.is_start else None
        self._sampler_state = self.sampler_now() if ledger.position.is_start else None

    def rewind_sampler(self, state: dict[str, Any] | None) -> None:
        if state:
            self.loader.sampler_generators.load(state)
            self._sampler_state = state

    def sampler_now(self) -> dict[str, Any]:
        return self.loader.sampler_generators.states()

    def end_pass(self) -> None:
        self._epoch_closed = self.session.ledger.pass_is_over or not self.trainer.control.should_training_stop
        self._at_stop = None if self._epoch_closed else capture_random(self.trainer.args.device)
        self._note_generators()

    def _save_checkpoint(self, call: Call, model: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
        with self._random_state_of_the_step():
            result = call(model, trial, *args, **kwargs)
        if self.session.part(Bookkeeper):  # else the ledger stands still, and a later resume would trust it
            self.session.run.probe("Writing our file into checkpoints", self._write, trial)
        return result

    @contextlib.contextmanager
    def _random_state_of_the_step(self) -> Iterator[None]:
        """A checkpoint can come in the next step, as on SIGTERM, or after an evaluation that only the stop caused."""
        window = self.session.window
        then = window.before_fetch if window and self.session.in_step else self._at_stop
        if then is None:
            yield
            return
        now = capture_random(self.trainer.args.device)
        then.restore()
        try:
            yield
        finally:
            now.restore()

    def _write(self, trial: Any) -> None:
        trainer, ledger, state = self.trainer, self.session.ledger, self.trainer.state
        control = trainer.control
        cut_short = control.should_epoch_stop and not (control.should_training_stop or self.session.in_step)
        over = ledger.pass_is_over or self._epoch_closed or cut_short
        progress = Progress(
            state.global_step,
            state.global_step - self.schedule_offset,
            state.max_steps - self.schedule_offset,
            ledger.shape,
            Position(ledger.position.epoch + 1) if over else ledger.position,
            ledger.promised,
        )
        if over:
            saved = DataloaderState(progress, self._epoch_closed, sampler_state=self.sampler_now())
        elif progress.position.is_start:  # the first step of a pass did not get to its update
            saved = DataloaderState(progress, True, self.pass_start, sampler_state=self._sampler_state)
        else:
            saved = DataloaderState(progress, False, self.pass_start, *self.read_ahead.mark, self._sampler_state)
        have_moved_on = self.session.in_step or self._at_stop is not None
        generators = self._generators_then if have_moved_on else self.loader.data_generators.states()
        saved = replace(
            saved, data_generators=generators, epoch_begin=None if over else self._epoch_begin, data=self._data
        )
        folder = Path(trainer._get_output_dir(trial)) / f"checkpoint-{state.global_step}"
        if folder.is_dir():
            bookmark.write(saved, folder, trainer.args.process_index, state.epoch)
