"""Follows a script's prepared loaders, saves their place with `save_state`, and goes back to it after `load_state`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from observatory.core.findings import Finding
from observatory.core.patching import Call, Patches
from observatory.engine.epoch_tracker import Position
from observatory.engine.order import Stage
from observatory.engine.training_plugin import TrainingPlugin
from observatory.integrations.accelerate.resume import saved as saved_loop
from observatory.integrations.accelerate.resume.counters import script_frames
from observatory.integrations.accelerate.resume.epoch import LoaderEpoch
from observatory.integrations.accelerate.resume.history import History
from observatory.integrations.accelerate.resume.moving import Iterate
from observatory.integrations.accelerate.resume.obstacles import SWITCH
from observatory.integrations.accelerate.resume.resume import Resume
from observatory.integrations.accelerate.stages import AccelerateStage


class AccelerateResume(TrainingPlugin):
    title = "Exact resume"

    def on_attach(self) -> None:
        self._script_loop: Any = self.loop  # an AccelerateLoop, whose module imports this one
        self._history: History | None = None  # from the first backward pass
        self._resume: Resume | None = None  # until the first update
        self._outcome: Callable[[], Finding | None] | None = None
        self._loads = 0
        self._fetched: list[LoaderEpoch] = []  # since the latest backward pass
        self._guard = _Guard(self.guarded)
        self.patches.on_undo(self._end)
        self.wrap(Stage.ITERATE, self._iterate)
        self.wrap(Stage.BACKWARD, self._backward)
        self.wrap(AccelerateStage.LOAD_STATE, self._load_state)
        if self.settings.allows(SWITCH):
            self.wrap(AccelerateStage.SAVE_STATE, self._save_state)

    def _end(self) -> None:
        self._guard.close()
        if self._resume:
            self._resume.stop_repeating()

    def _save_state(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        folder = call(*args, **kwargs)
        if self._history and folder:
            self._history.save(Path(folder).absolute(), self.loop.global_step)
        return folder

    def _load_state(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Once the loop has trained, it is a script's own way back, as to its best weights."""
        if self._history:
            return call(*args, **kwargs)
        accelerator, device = self._script_loop.accelerator, self.loop.device
        folders: list[str] = []  # accelerate chooses one itself under automatic_checkpoint_naming
        with accelerator.register_load_state_pre_hook(lambda models, folder: folders.append(folder)):
            result = call(*args, **kwargs)
        saved = saved_loop.read(Path(folders[0]), accelerator.process_index, device) if folders else None
        self._loads += 1
        self._resume = Resume(saved, accelerator, device, self.settings, f"resume/{self.run.info.id}/{self._loads}")
        if saved:
            self._script_loop.resume_at(saved.step)
        return result

    def _iterate(self, call: Call, loader: Any) -> Iterator[Any]:
        is_prepared = hasattr(loader, "iteration") and self._script_loop.accelerator is not None
        if not (is_prepared and torch.is_grad_enabled() and (self._resume or self.settings.allows(SWITCH))):
            return call(loader)  # type: ignore[no-any-return]
        return self._batches(self._guard, call, loader)

    def _batches(self, guard: "_Guard", iterate: Iterate, loader: Any) -> Iterator[Any]:
        """As accelerate's own, it does nothing before the first fetch."""
        with Patches() as patches:
            if (batches := guard(self._begin, iterate, loader, patches)) is None:
                patches.undo()
                batches = iterate(loader)
            first = list(itertools.islice(batches, 1))
        if first:
            yield first.pop()
            yield from batches

    def _begin(self, iterate: Iterate, loader: Any, patches: Patches) -> Iterator[Any]:
        frames, history = script_frames(), self._history
        epoch = LoaderEpoch(loader, self._script_loop.accelerator, frames)
        if history and history.is_next(epoch):
            history.settle(epoch)
            history.add(epoch)
        moved = self._resume.batches(epoch, frames, iterate, patches) if self._resume and not history else None
        epoch.read_ahead.hook(patches)
        batches = self._following(self._guard, epoch, moved[0] if moved else iterate(loader))
        return moved[1].batches(batches) if moved else batches

    def _following(self, guard: "_Guard", epoch: LoaderEpoch, batches: Iterator[Any]) -> Iterator[Any]:
        try:
            for batch in batches:
                guard(self._note_batch, epoch)
                yield batch
                del batch
                if epoch.is_unsettled and not epoch.at_end:
                    guard(self._settle)
        finally:
            epoch.is_closed = True
            guard(self._note_end, epoch)

    def _note_batch(self, epoch: LoaderEpoch) -> None:
        epoch.note_batch()
        if epoch not in self._fetched:
            self._fetched.append(epoch)

    def _settle(self) -> None:
        if self._history:
            self._history.settle(None)

    def _note_end(self, epoch: LoaderEpoch) -> None:
        self._fetched = [each for each in self._fetched if each is not epoch]
        if self._resume and not self._history:
            self._resume.note_end(epoch)

    def _backward(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        for epoch in self._fetched:
            is_first = epoch.first_trained is None
            epoch.note_backward()
            if not self._history:
                self._note_first_backward(epoch)
                continue
            epoch.is_irregular |= is_first and epoch.first_trained != epoch.start
            self._history.add(epoch)
        self._fetched.clear()
        return call(*args, **kwargs)

    def _note_first_backward(self, epoch: LoaderEpoch) -> None:
        resume, went_on = self._resume, epoch.first_trained or 0
        self._history = History(epoch, self._script_loop.accelerator.process_index, self.loop.device)
        # Batches that are passed over after load_state are the script's own way to resume.
        epoch.is_irregular |= went_on != epoch.start and (not resume or bool(resume.saved and resume.saved.irregular))
        if resume:
            resume.stop_repeating()
        if resume and resume.saved:
            epoch.number = resume.saved.position.epoch
        if resume and resume.has_moved(epoch):
            self.steps.tracker.move_to(Position(epoch.number, went_on))
            self.steps.tracker.fetch(1, exhausted=False)

    def on_step_end(self) -> None:
        if self._history:
            self._history.latest.applied = self._history.latest.trained
        if self._history and self._resume and not self._outcome:
            self._outcome = functools.partial(self._resume.finding, self._history.latest, self.loop.global_step - 1)
            self.listen_at_every_step("on_step_start")

    def on_step_start(self) -> None:
        """By now the script has counted its first step."""
        self.mute("on_step_start")
        self._report()

    def on_train_end(self) -> None:
        self._report()

    def _report(self) -> None:
        if outcome := self._outcome:
            self._resume = self._outcome = None
            if found := outcome():
                self.loop.report(found)


class _Guard:
    """A script's iterator runs outside the engine's wrappers, and may outlive the plugin."""

    def __init__(self, guarded: Callable[..., Any]) -> None:
        self._guarded: Callable[..., Any] | None = guarded

    def __call__(self, work: Callable[..., Any], *args: object) -> Any:
        return self._guarded(work, *args) if self._guarded else None

    def close(self) -> None:
        self._guarded = None
