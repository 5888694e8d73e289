"""Measures the optimizer steps of a loop that is not Trainer's, through torch's own optimizer hooks."""

import multiprocessing
import os
import sys
import threading
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from observatory.core.patching import Patches
from observatory.probes.interval_stats import IntervalStats
from observatory.probes.streams import is_capturing
from observatory.runtime import ambient
from observatory.runtime.identity import RankInfo, open_run, script_name
from observatory.runtime.run import Run, open_runs

_TITLE = "Measuring optimizer steps"
_lock = threading.RLock()  # the loops of all threads are one run


class _Stepping(threading.local):
    frame: int | None = None  # of the outermost step, since optimizers wrap each other


class PlainLoop:
    """A step lasts from the end of one optimizer.step() to the end of the next. The run lasts until the exit."""

    def __init__(self) -> None:
        self._run: Run | None = None
        self._steps = 0
        self._stepping = _Stepping()

    def before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            ambient.observing(_TITLE, self._begin_step, optimizer, has_closure, sys._getframe(1))

    def after(self, optimizer: Any, *arguments: object) -> None:
        if not torch.compiler.is_compiling() and self._stepping.frame == id(sys._getframe(1)):
            self._stepping.frame = None
            with _lock:
                ambient.observing(_TITLE, self._end_step, optimizer)

    def close(self) -> None:
        if self._run:
            self._run.close()

    def _begin_step(self, optimizer: Any, has_closure: bool, frame: FrameType) -> None:
        with _lock:  # a run that another thread is just opening would look like a Trainer's
            is_trainers = any(not run.lasts_until_exit for run in open_runs())
        if is_trainers or self._is_inside_a_step(frame):
            return
        weight = next((weight for group in optimizer.param_groups for weight in group["params"]), None)
        if weight is None or is_capturing(weight.device):
            return
        if multiprocessing.current_process().daemon:  # a loader's or a pool's worker would pass for the job
            return
        with _lock:
            if self._run is None or not self._run.is_open:
                self._open(weight.device)
            assert self._run
            self._stepping.frame = id(frame)
            if not has_closure:  # which holds the forward and the backward pass
                self._run.timeline.enter("optimizer")

    def _is_inside_a_step(self, frame: FrameType) -> bool:
        outer = frame.f_back if self._stepping.frame else None
        while outer and not (id(outer) == self._stepping.frame and outer.f_code is frame.f_code):
            outer = outer.f_back
        return outer is not None

    def _open(self, device: torch.device) -> None:
        opener = partial(open_run, "train", script_name(), ambient.settings(), device, RankInfo.from_launcher())
        run = self._run = ambient.begin(opener).until_exit()
        self._steps, run.step = 0, lambda: self._steps + 1

    def _end_step(self, optimizer: Any) -> None:
        run, rate = self._run, optimizer.param_groups[0].get("lr")
        assert run
        self._steps += 1
        work = IntervalStats(run.timeline.device).named("step", self._steps, run.read_memory())
        work.add("learning_rate", rate)
        run.timeline.enter("other")
        run.emit(run.timeline.cut(work))


def hook(torch_module: object, patches: Patches) -> None:
    loop = PlainLoop()
    patches.on_undo(loop.close)
    patches.on_undo(register_optimizer_step_pre_hook(loop.before).remove)
    patches.on_undo(register_optimizer_step_post_hook(loop.after).remove)


def _leave_forked_child() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child)
