"""The hand-written loop that this process is running, and when one begins.

One begins where a script that has built an optimizer reads a DataLoader, calls `backward` or steps, and no Trainer is
at work. It stays uncertain until it trains, and leaves no record if it never does.
"""

import contextlib
import functools
import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from observatory.core.patching import Call
from observatory.probes.streams import is_capturing
from observatory.runtime import ambient
from observatory.runtime.run import open_runs

TITLE = "Following the training loop"
Opener = Callable[[Sequence[Any]], Any]  # optimizers -> a loop, or None if they are not that framework's


class Script:
    def __init__(self) -> None:
        self.loop: Any = None  # a TorchLoop, which is imported only if the process trains
        self.openers: list[Opener] = []  # the last is asked first
        self.opening_loader: Any = None  # while a loop begins, if the script is about to read one
        self._new: weakref.WeakKeyDictionary[Any, threading.Thread] = weakref.WeakKeyDictionary()  # of no run yet
        self._frameworks = 0  # that are at work, and open their loop themselves
        self._lock = threading.RLock()

    def note_optimizer(self, optimizer: Any) -> None:
        if not self._is_anothers():
            self._new[optimizer] = threading.current_thread()

    @property
    def has_new_optimizer(self) -> bool:
        return bool(self._new)

    def follow(self, method: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Passes a call to that method of the loop, if there is one."""
        if (loop := self.loop) is None or not loop.is_open:
            return call(*args, **kwargs)
        return loop.follow(getattr(loop, method), call, *args, **kwargs)

    def expect_training(self, stepping: Any = None, loader: Any = None) -> None:
        """Begins a loop, unless one is under way for these weights."""
        loop = self.loop if self.loop and self.loop.is_open else None
        is_known = stepping is None or (loop and stepping in loop.optimizers and loop.is_own_thread)
        if (is_known and not self._new) or (loop and loop.is_busy):
            return
        with self._lock:
            self.opening_loader = loader
            try:
                ambient.observing(TITLE, self._begin_if_due, stepping)
            finally:
                self.opening_loader = None

    def _begin_if_due(self, stepping: Any) -> None:
        thread, loop = threading.current_thread(), self.loop if self.loop and self.loop.run.is_open else None
        if self._is_anothers():
            if stepping is not None:
                self._new.pop(stepping, None)
            return
        new = [optimizer for optimizer, maker in self._new.items() if maker is thread and optimizer is not stepping]
        new = new if stepping is None else [stepping, *new]
        weights = [weight for optimizer in new for group in optimizer.param_groups for weight in group["params"]]
        if not weights or is_capturing(weights[0].device):
            return
        for optimizer in new:
            self._new.pop(optimizer, None)
        if loop and (not loop.is_open or loop.adopt(new, weights)):  # one that has had a fault is not begun again
            return
        if loop:
            new += [] if loop.is_certain else [optimizer for optimizer in loop.optimizers if optimizer not in new]
            loop.close()
        self.loop = None
        self.loop = next(filter(None, (opener(new) for opener in reversed(self.openers))), None)

    def _is_anothers(self) -> bool:
        """A loader's or a pool's worker would pass for the job."""
        is_worker = multiprocessing.current_process().daemon
        return bool(self._frameworks) or is_worker or not all(run.lasts_until_exit for run in open_runs())

    @contextlib.contextmanager
    def leaving_to_a_framework(self) -> Iterator[None]:
        self._frameworks += 1
        try:
            yield
        finally:
            self._frameworks -= 1

    def reconsider(self) -> None:
        """A loop that has not trained yet may have begun too early, as at a look at the data before `prepare`."""
        if (loop := self.loop) and loop.is_open and not loop.is_certain and loop.is_listening:
            self._new.update(dict.fromkeys(loop.optimizers, loop.thread))
            loop.close()

    def end(self, error: BaseException | None = None, is_final: bool = False) -> None:
        loop, self.loop = self.loop, None
        if loop:
            loop.close(error, is_final)

    def leave_to_parent(self) -> None:
        self.loop, self._lock = None, threading.RLock()
        self._new.clear()


def following(method: str, *, begins: bool = False) -> Call:
    """A hook that passes its call to that method of the loop."""

    def hook(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        if begins:
            script.expect_training()
        return script.follow(method, call, *args, **kwargs)

    return hook


def timed_as(phase: str) -> Call:
    """A hook that books its call to that phase."""

    def hook(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        if (loop := script.loop) is None:
            return call(*args, **kwargs)
        return loop.follow(functools.partial(loop.during, phase), call, *args, **kwargs)

    return hook


script, saving = Script(), following("saving")
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=script.leave_to_parent)
