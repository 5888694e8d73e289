"""Tells a script's epochs from its evaluations, by what it does with each DataLoader."""

import math
import weakref
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import IterableDataset

from observatory.core.batch_config import BatchConfig
from observatory.engine.engine import Engine
from observatory.engine.order import Stage
from observatory.integrations.torch.progress import Progress

Take = Callable[[Iterator[Any], int], tuple[list[Any], None]]  # as the stage FETCH


class Epoch:
    """One iteration over a loader."""

    def __init__(self, loader: Any) -> None:
        self.loader = weakref.ref(loader)
        self.length: int | None = None
        self.follower: weakref.ref[Epochs] | None = None
        self.is_evaluation = self.was_trained = self.is_over = False
        self.fetched = 0
        self.since: tuple[object, int] = None, 0  # the timeline's marks, and their number, at its first fetch


class Epochs:
    """A wrong guess here books time to the wrong phase, and changes nothing in the run."""

    def __init__(
        self, engine: Engine, progress: Progress, is_training: Callable[[], bool], config: Callable[[Any], BatchConfig]
    ) -> None:
        self._engine, self._progress, self._steps = engine, progress, progress.steps
        self._timeline, self._is_training, self._config = progress.timeline, is_training, config
        self.current: Epoch | None = None  # the latest of the training loader. Others may be read beside it.
        self._evaluation: Epoch | None = None
        self._unused: list[Epoch] = []  # whose latest batch no backward pass has followed
        self._trained: weakref.WeakSet[Any] = weakref.WeakSet()
        self._trains_in_train_mode = False

    @property
    def is_fetching(self) -> bool:
        """For training."""
        return self._timeline.phase == "data"

    def begin(self, epoch: Epoch) -> None:
        epoch.follower, loader = weakref.ref(self), epoch.loader()
        epoch.length = length_of(loader)
        self._leave_evaluation_for(loader)
        looks_like_evaluation = loader not in self._trained and self._trains_in_train_mode and not self._is_training()
        if self._progress.is_evaluating or looks_like_evaluation or not torch.is_grad_enabled():
            epoch.is_evaluation = True
            if not self._progress.is_evaluating and self._progress.has_trained:
                self._evaluation = epoch
                self._progress.begin_evaluation()
        else:
            self._begin_training(epoch)

    def limit(self, batches: float) -> None:
        """For a framework that ends the epoch under way after so many."""
        if (epoch := self.current) and batches < (epoch.length or math.inf):
            epoch.length = int(batches)
            self._steps.tracker.read_from(self._config(epoch.loader()), epoch.length, is_repeat=False)

    def _leave_evaluation_for(self, loader: Any) -> None:
        """A script may take a few batches to evaluate on, and keep that iterator."""
        if self._evaluation and torch.is_grad_enabled() and loader in self._trained:
            self._evaluation = None
            self._progress.end_evaluation()

    def _begin_training(self, epoch: Epoch) -> None:
        last, tracker, loader = self.current, self._steps.tracker, epoch.loader()
        if last and not last.is_over:
            if last.loader() is not loader and last.fetched != last.length:
                return
            self.end(last)
        self._unused = [each for each in self._unused if not each.is_over]
        self.current, self._timeline.expects_progress = epoch, True
        tracker.read_from(self._config(loader), epoch.length, is_repeat=bool(last and not last.was_trained))
        self._steps.start_epoch()

    def fetch(self, epoch: Epoch, take: Take, iterator: Iterator[Any]) -> list[Any]:
        if epoch.follower is None or epoch.follower() is not self:
            self.begin(epoch)
        if not epoch.is_evaluation:
            self._leave_evaluation_for(epoch.loader())
        is_held_out = not torch.is_grad_enabled() and bool(self._trained) and epoch.loader() not in self._trained
        if epoch.is_evaluation or self._progress.is_evaluating or is_held_out:
            if batches := take(iterator, 1)[0]:
                self._timeline.progressed = perf_counter()
                self._engine.emit("on_evaluation_batch", batches[0])
            return batches
        self._progress.end_step()
        if epoch.fetched != epoch.length:  # else it is only asked in order to end it
            self._progress.start_step()
        if not epoch.fetched:
            epoch.since = self._timeline.marks, len(self._timeline.marks)
        previous = self._timeline.phase
        self._timeline.enter("data")
        try:
            fetched: list[Any] = self._engine.call(Stage.FETCH, take, iterator, 1)[0]
        except BaseException:
            self._timeline.note_failure()
            self._timeline.enter("other")
            raise
        if not fetched:
            self._timeline.enter(previous)
            return fetched
        self._progress.start_step()
        self._timeline.enter("forward")
        epoch.fetched += 1
        if epoch is self.current:
            self._steps.tracker.fetch(1, exhausted=False)
        if epoch not in self._unused:
            self._unused.append(epoch)
        return fetched

    def note_backward(self) -> None:
        if evaluation := self._evaluation:  # it was none
            self._evaluation, evaluation.is_evaluation = None, False
            self._progress.end_evaluation()
            self._begin_training(evaluation)
            self._unused.append(evaluation)
        for epoch in self._unused:
            if not epoch.was_trained and (loader := epoch.loader()) is not None:
                epoch.was_trained, self._trains_in_train_mode = True, self._is_training()
                self._trained.add(loader)
            self._steps.tracker.waiting += epoch is self.current
        self._unused.clear()

    def end(self, epoch: Epoch, is_exhausted: bool = False) -> None:
        if epoch.is_over or epoch.follower is None or epoch.follower() is not self:
            return
        epoch.is_over = True
        if epoch is self._evaluation:
            self._evaluation = None
            self._progress.end_evaluation()
        if epoch.is_evaluation or self._progress.is_evaluating:
            return
        if epoch in self._unused and (epoch.was_trained or is_exhausted):  # else as in `next(iter(loader))`
            self._unused.remove(epoch)
        if is_exhausted and epoch.fetched and not epoch.was_trained and epoch.since[0] is self._timeline.marks:
            is_evaluation = self._progress.has_trained and epoch.loader() not in self._trained
            self._progress.rebook(epoch.since[1], is_evaluation)
        if epoch is self.current:
            self._timeline.expects_progress = False
            if is_exhausted:
                self._steps.tracker.fetch(0, exhausted=True)
            self._progress.end_epoch()


def length_of(loader: Any) -> int | None:
    """Not of a stream: once asked for its length, a DataLoader warns at each batch beyond it."""
    if isinstance(getattr(loader, "dataset", None), IterableDataset):
        return None
    try:
        return len(loader)
    except (TypeError, AttributeError, NotImplementedError):
        return None
