"""Lets the record be finished at a SIGTERM, which then has the effect it would have had."""

import _imp
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from importlib import import_module
from types import FrameType
from typing import Any

from observatory.runtime.native_signals import native_handler, set_python_handler, terminate

_MAIN_THREAD_WAIT = 0.3
_LONGEST_DELAY = 3.0
_unconverted = import_module("_signal")  # `signal` turns any handler that is an int into SIG_DFL or SIG_IGN
_heard = 0.0
_forking = threading.local()
_listener: "_BeforeHandler | _BeforeDefault | None" = None

Before = Callable[[bool], None]


class _BeforeHandler:
    """Stands in front of the user's handler."""

    def __init__(self, handler: Any, before: Before) -> None:
        # One of an earlier run, which somebody saved and has put back.
        self._handler: Any = handler._handler if isinstance(handler, _BeforeHandler) else handler
        self._before = before

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            _note(self._before)
        finally:  # another signal's handler can raise in that wait
            self._handler(number, frame)

    def start(self) -> bool:
        set_python_handler(self)
        return True

    def stop(self, in_child: bool = False) -> None:
        if _is_handler(self):
            set_python_handler(self._handler)


class _BeforeDefault(int):
    """Stands in for the default action.

    It is the int 0, so `signal` shows it as SIG_DFL. Code that asks whether there is a handler, chains to the previous
    one or puts it back therefore does as it would without us.

    Python runs a handler only on the main thread, which may hang in a collective. So a thread listens too.
    """

    def __new__(cls, before: Before) -> "_BeforeDefault":
        return super().__new__(cls, signal.SIG_DFL)

    def __init__(self, before: Before) -> None:
        self._before = before
        self._dying = threading.Lock()
        self._called = False
        self._reader, self._writer = os.pipe()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self._called:
            self._called = True
            # A signal to the group kills DataLoader's workers too, and torch's handler would raise in our wait.
            _unconverted.signal(signal.SIGCHLD, lambda *_: None)
            with contextlib.suppress(RuntimeError):  # exporters import, and the code we interrupted never goes on
                while True:
                    _imp.release_lock()
            self._die()
            time.sleep(_LONGEST_DELAY)  # the thread is at it, and the script must not go on to exit first
            terminate()

    def start(self) -> bool:
        os.set_blocking(self._writer, False)
        if (taken := signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)) != -1:  # as by asyncio
            signal.set_wakeup_fd(taken)
            self._close_pipe()
            return False
        threading.Thread(target=self._listen, name="observatory-signal", daemon=True).start()
        _unconverted.signal(signal.SIGTERM, self)
        self._native = native_handler()
        return True

    def is_covered(self) -> bool:
        """By a native handler that was set since. Stopping would remove that one, and it may chain to us."""
        return _is_handler(self) and native_handler() != self._native

    def stop(self, in_child: bool = False) -> None:
        if _is_handler(self):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if (other := signal.set_wakeup_fd(-1)) != self._writer:
            signal.set_wakeup_fd(other)
        if in_child:
            self._close_pipe()
        else:  # ends the thread. A forked worker may hold the pipe open, so closing it would not do.
            with contextlib.suppress(OSError):
                os.write(self._writer, b"\0")

    def _close_pipe(self) -> None:
        os.close(self._reader)
        os.close(self._writer)

    def _listen(self) -> None:
        while (number := os.read(self._reader, 1)[0]) != 0:
            if number == signal.SIGTERM and _is_handler(self):
                self._die_in_time()
            elif number == signal.SIGTERM:  # a handler has been set since
                _note(self._before)
        self._close_pipe()

    def _die_in_time(self) -> None:
        """Whoever finishes the record may block, as in printing to a full pipe, so this thread only keeps the time."""
        stand_in = threading.Timer(_MAIN_THREAD_WAIT, self._die)
        try:
            stand_in.start()
        except RuntimeError:  # no new threads while the interpreter shuts down
            self._die()
        time.sleep(_LONGEST_DELAY)
        terminate()

    def _die(self) -> None:
        if self._dying.acquire(blocking=False):
            try:
                self._before(True)
            finally:
                terminate()


def listen(before: Before) -> None:
    """`before` is told whether the process is about to end."""
    global _listener
    if _listener is None and _can_set_handlers():
        previous = signal.getsignal(signal.SIGTERM)
        # Python shows SIG_DFL also where native code has set a handler. The kernel spares process 1 the default.
        if callable(previous) or (previous == signal.SIG_DFL and not native_handler() and os.getpid() != 1):
            listener = _BeforeHandler(previous, before) if callable(previous) else _BeforeDefault(before)
            _listener = listener if listener.start() else None


def stop_listening() -> None:
    global _listener
    if isinstance(_listener, _BeforeDefault) and _listener.is_covered():
        return
    if _listener is not None and _can_set_handlers():
        listener, _listener = _listener, None
        listener.stop()


def heard_since(moment: float) -> bool:
    return _heard >= moment


def _note(before: Before) -> None:
    global _heard
    _heard = time.time()
    before(False)


def _is_handler(listener: object) -> bool:
    return _unconverted.getsignal(signal.SIGTERM) is listener


def _can_set_handlers() -> bool:
    return sys.platform != "win32" and threading.current_thread() is threading.main_thread()


def _hold_back_for_fork() -> None:
    """Until a child has let go of our pipe, a SIGTERM for it would be heard by the parent's thread."""
    listens = isinstance(_listener, _BeforeDefault)
    _forking.held = listens and signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _let_through() -> None:
    if vars(_forking).pop("held", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _leave_forked_child() -> None:
    global _listener
    listener, _listener = _listener, None
    try:
        if listener is not None:
            listener.stop(in_child=True)
    finally:
        _let_through()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_back_for_fork, after_in_parent=_let_through, after_in_child=_leave_forked_child)
