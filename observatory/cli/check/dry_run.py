"""Ends a checked script after its first steps, and has each check say what it knows by then."""

import contextlib
import itertools
import os
import statistics
import sys
import threading
import time
from typing import Any, ClassVar, cast

import torch

from observatory.cli.check.outcome import Outcome
from observatory.cli.check.script import CheckedScript, describe_error
from observatory.core.errors import ObservatoryError
from observatory.core.patching import Call
from observatory.engine.engine import Engine
from observatory.engine.order import Stage
from observatory.guards.checks.check import RunCheck
from observatory.guards.checks.lightning import lightning_trainer

_LEAST_TIMED = 2


class DryRun(RunCheck):
    title = "Ending the checked script"
    script: ClassVar[CheckedScript]

    def error_without(self, plugins: Any) -> ObservatoryError | None:
        if type(self).__name__ in plugins:
            self.script.stop("Observatory could no longer follow its loop")
        return None

    def on_attach(self) -> None:
        self._emit = cast(Engine, self._engine).emit

    def on_train_start(self) -> None:
        self._ends: list[float] = []
        self._rate: list[Any] = []
        self._thread, self._has_ended = threading.get_ident(), False
        self.wrap(Stage.SAVE_CHECKPOINT, self._save, self.train_patches)
        self.wrap(Stage.SAVE_CALLBACKS, lambda call: None, self.train_patches)
        self.wrap(Stage.LOAD_BEST_MODEL, lambda call: self.script.stop("its training was over"), self.train_patches)

    def on_step_end(self) -> None:
        if self.run.timeline.device is not None:
            torch.accelerator.synchronize(self.run.timeline.device)
        self._ends.append(time.perf_counter())
        self._note_progress()
        self.script.error, self.script.handled = None, sys.exc_info()[1]
        if len(self._ends) == 1:
            self.script.files.has_trained, self.script.pid = True, os.getpid()
            self.train_patches.lend(self.script, end_run=self._end_run)
        if len(self._ends) >= self.script.order.steps:
            self.script.stop("")
        if 0 < self.loop.max_steps <= self.loop.global_step:
            self.script.stop("its training was over")

    def on_train_end(self) -> None:
        if self._ends and not self._has_ended:
            self.script.stop("its training was over")

    def on_exception(self, error: BaseException) -> None:
        """The script may catch it, and save."""
        self.script.error = describe_error(error)

    def _save(self, call: Call) -> Any:
        """Trainer does without its checkpoint. Lightning writes its own by way of a buffer, and to any place."""
        if self.loop.checkpoints.can_save:
            return None
        return self.script.stop("it was about to save") if lightning_trainer(self.loop) else call()

    def _end_run(self, error: BaseException | None) -> None:
        self._has_ended = True
        if threading.get_ident() != self._thread:
            self.run.flush()
            return
        if error is None:
            with contextlib.suppress(NotImplementedError):
                self.loop.stop()
            with contextlib.suppress(ObservatoryError):  # its finding is in the record
                self._emit("on_dry_run_end")
                self._emit("on_train_end")
        self.run.close(error)

    def _note_progress(self) -> None:
        loop, ends = self.loop, self._ends
        times = [end - start for start, end in itertools.pairwise(ends[1:])]  # the first two steps set much up
        before, self._rate = self._rate, [group.get("lr") for group in loop.torch_optimizer.param_groups][:1]
        rises = all(isinstance(rate, float) for rate in before + self._rate) and bool(before) and self._rate > before
        self.script.progress = Outcome(
            record=str(self.run.folder),
            steps=len(ends),
            planned_steps=loop.max_steps - loop.global_step + len(ends) if loop.max_steps else None,
            seconds_per_step=statistics.median(times) if len(times) >= _LEAST_TIMED else None,
            is_warming_up=rises,
            ranks_here=int(os.environ.get("LOCAL_WORLD_SIZE") or loop.strategy.world_size),
        )
