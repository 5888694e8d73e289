"""Holds signals back until the loop has saved, and then lets them do what they would have done."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from observatory.runtime import fatal_signals
from observatory.runtime.run import before_signal

_ECHO = 5.0  # seconds. A launcher passes on a signal that the scheduler has also sent to its workers.
_handlers: list["_Handler"] = []


class _Handler(fatal_signals.OwnHandler):
    """Once it is let go it acts as the one before it did, since a later handler may chain to it."""

    def __init__(self, number: int, hear: Callable[[int], None]) -> None:
        fatal_signals.leave(number)
        self.number, self._action = number, fatal_signals.action_of(number)
        self._hear: Callable[[int], None] | None = hear
        self._previous: Any = signal.getsignal(number) or signal.SIG_DFL
        signal.signal(number, self)
        signal.siginterrupt(number, False)  # native code that is reading or waiting goes on
        _handlers.append(self)

    @property
    def is_set(self) -> bool:
        return signal.getsignal(self.number) is self

    @property
    def is_fatal(self) -> bool:
        return self._action[0] is None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._hear:
            self._hear(number)
        elif callable(self._previous):
            self._previous(number, frame)
        elif self._previous is signal.SIG_DFL:
            fatal_signals.end_by(number, before_signal)

    def let_go(self) -> None:
        self._hear = None
        if self in _handlers:
            _handlers.remove(self)
        if self.is_set and threading.current_thread() is threading.main_thread():
            signal.signal(self.number, self._previous)
            fatal_signals.set_action(self.number, self._action)


class HeldSignals:
    """For the main thread."""

    def __init__(self, numbers: Sequence[int], on_signal: Callable[[int], None]) -> None:
        self.numbers, self._on_signal = numbers, on_signal
        self.heard: int | None = None
        self.is_saving = False
        self._heard_at = 0.0
        self._handlers: dict[int, _Handler] = {}

    def hold(self) -> None:
        """Calling it again covers a handler that the script has set since."""
        for number in self.numbers:
            if not (handler := self._handlers.get(number)) or not handler.is_set:
                if handler:
                    handler.let_go()
                self._handlers[number] = _Handler(number, self._hear)

    def let_go(self) -> None:
        while self._handlers:
            self._handlers.popitem()[1].let_go()

    def pass_on(self, number: int) -> None:
        """Returns only if the script has a handler that does, or ignores the signal. None is held afterwards."""
        if (handler := self._handlers.get(number)) and handler.is_fatal:
            self.is_saving = True  # an echo must not cut the record short
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            fatal_signals.end_by(number, before_signal)
        self.heard = None
        self.let_go()
        signal.raise_signal(number)

    def _hear(self, number: int) -> None:
        if self.is_saving and number != signal.SIGINT:
            return
        if self.heard is None and not self.is_saving:
            self.heard, self._heard_at = number, time.monotonic()
            self._on_signal(number)
        elif number == signal.SIGINT or (number == self.heard and time.monotonic() > self._heard_at + _ECHO):
            self.pass_on(number)  # whoever sends it will not wait


def _leave_forked_child() -> None:
    while _handlers:
        _handlers[-1].let_go()
    fatal_signals.stop_listening()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child)
