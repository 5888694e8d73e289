"""Tells where one step of a hand-written loop ends and the next begins.

A step is all that the script does with its batches until each optimizer has stepped, as both do in a GAN. If only some
do, it ends at the next fetch, evaluation or checkpoint, or when one of them steps again.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from observatory.engine.steps import Steps
from observatory.probes.timeline import Timeline

_MOST_MARKS = 20_000  # of a step that never ends, as where the optimizer's step is compiled and so unseen


class Progress:
    def __init__(self, steps: Steps, timeline: Timeline, optimizers: Callable[[], int], global_step: int) -> None:
        self.steps, self.timeline, self._optimizers = steps, timeline, optimizers
        self.global_step = global_step
        self.has_trained = False  # whether there has been a backward pass or an update
        self.is_evaluating = False
        self.stepped: list[int] = []  # the optimizers of the step under way, by id
        self._first_norm: Any = None
        self._saved_step: int | None = None

    def resume_at(self, global_step: int) -> None:
        self.end_step()
        self.steps.meter.close_step()
        self.global_step = global_step
        self.steps.meter.begin_at(global_step)

    def start_step(self) -> None:
        """Unless one is under way."""
        if not self.steps.in_step:
            self.steps.start_step()
        self.bound_timeline()

    def bound_timeline(self) -> None:
        if len(self.timeline.marks) > _MOST_MARKS:
            self.steps.meter.give_up_step()

    def before_update(self, optimizer: object) -> None:
        if id(optimizer) in self.stepped:
            self.end_step()
        self.has_trained = True
        self.start_step()

    def after_update(self, optimizer: object) -> None:
        meter = self.steps.meter
        if not self.stepped:
            self._first_norm = meter.grad_norm
        self.stepped.append(id(optimizer))
        meter.grad_norm = None
        if len(self.stepped) >= self._optimizers():
            self.end_step()

    def end_step(self) -> None:
        """If an optimizer has stepped."""
        if self.stepped:
            self.stepped, self.global_step = [], self.global_step + 1
            self.steps.meter.grad_norm, self._first_norm = self._first_norm, None
            self.steps.end_step(self.global_step)

    def end_epoch(self) -> None:
        """The script may now do anything, for any time, so the last step is sent off."""
        self.end_step()
        self.timeline.enter("other")
        self.steps.meter.close_step()
        self.steps.meter.step = self.global_step  # a fetch that found no batch has begun the next
        self.steps.end_epoch()

    def begin_evaluation(self) -> None:
        self.end_step()
        self.is_evaluating, self._phase = True, self.timeline.phase
        self.steps.meter.begin_interval("evaluate", "evaluate")

    def end_evaluation(self) -> None:
        if self.is_evaluating:
            self.is_evaluating = False
            self.steps.meter.end_interval(self._phase)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        if self.is_evaluating:
            yield
            return
        self.begin_evaluation()
        try:
            yield
        except BaseException:
            self.timeline.note_failure()
            raise
        finally:
            self.end_evaluation()

    def rebook(self, since: int, is_evaluation: bool) -> None:
        """For a loader that was read to its end and never trained on. `since` is as for `Timeline.rebook`."""
        self.timeline.rebook(since + 1, "evaluate" if is_evaluation else "other")
        if is_evaluation:
            self.steps.meter.join_interval("evaluate", "evaluate")
            self.steps.meter.end_interval("other")
        else:
            self.steps.meter.give_up_step()

    @property
    def has_saved(self) -> bool:
        """Since the latest update."""
        return self._saved_step == self.global_step and not self.stepped

    def saving(self) -> contextlib.AbstractContextManager[None]:
        """Several files that are saved after one step are one checkpoint."""
        self.end_step()
        is_first, self._saved_step = not self.has_saved, self.global_step
        return self.steps.meter.interval("save" if is_first else "between", "save")
