"""Lets the record be finished at a SIGTERM, which then has the effect it would have had.

Python runs a handler only on the main thread, which may hang in a collective. So a thread listens too.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

_MAIN_THREAD_WAIT = 0.3
_LONGEST_DELAY = 3.0
_heard = 0.0
_listener: "_Listener | None" = None


class _Listener:
    def __init__(self, previous: Any, before: Callable[[bool], None]) -> None:
        self.previous, self._before = previous, before
        self._dying = threading.Lock()
        self._pipe: tuple[int, int] | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        global _heard
        _heard = time.time()
        if callable(self.previous):
            self._before(False)
            self.previous(number, frame)
        elif self._is_handler():  # else a later handler calls us, and would not have called the default
            self._die()

    def start(self) -> bool:
        if not callable(self.previous):
            reader, writer = self._pipe = os.pipe()
            os.set_blocking(writer, False)
            if (taken := signal.set_wakeup_fd(writer, warn_on_full_buffer=False)) != -1:  # as by asyncio
                signal.set_wakeup_fd(taken)
                self.close_pipe()
                return False
            threading.Thread(target=self._listen, args=(reader,), name="observatory-signal", daemon=True).start()
        signal.signal(signal.SIGTERM, self)
        return True

    def stop(self) -> None:
        if self._is_handler():
            signal.signal(signal.SIGTERM, self.previous)
        if self._pipe and (other := signal.set_wakeup_fd(-1)) != self._pipe[1]:
            signal.set_wakeup_fd(other)

    def wake(self) -> None:
        """Ends the thread. A forked worker may hold the pipe open, so closing it would not do."""
        if self._pipe:
            with contextlib.suppress(OSError):
                os.write(self._pipe[1], b"\0")

    def close_pipe(self) -> None:
        pipe, self._pipe = self._pipe, None
        for descriptor in pipe or ():
            os.close(descriptor)

    def _is_handler(self) -> bool:
        return signal.getsignal(signal.SIGTERM) is self

    def _listen(self, reader: int) -> None:
        while (number := os.read(reader, 1)[0]) != 0:
            if number == signal.SIGTERM and self._is_handler():
                time.sleep(_MAIN_THREAD_WAIT)
                self._die()
                time.sleep(_LONGEST_DELAY)
                _kill()
        self.close_pipe()

    def _die(self) -> None:
        if self._dying.acquire(blocking=False):
            try:
                self._before(True)
            finally:
                _kill()


def listen(before: Callable[[bool], None]) -> None:
    """`before` is told whether the process is about to end."""
    global _listener
    previous = signal.getsignal(signal.SIGTERM)
    # The kernel spares process 1 the default.
    has_effect = callable(previous) or (previous == signal.SIG_DFL and os.getpid() != 1)
    if _listener is None and has_effect and _can_set_handlers():
        listener = _Listener(previous, before)
        _listener = listener if listener.start() else None


def stop_listening() -> None:
    global _listener
    if _listener and _can_set_handlers():
        listener, _listener = _listener, None
        listener.stop()
        listener.wake()


def heard_since(moment: float) -> bool:
    return _heard >= moment


def _can_set_handlers() -> bool:
    return sys.platform != "win32" and threading.current_thread() is threading.main_thread()


def _kill() -> None:
    ctypes.CDLL(None).signal(int(signal.SIGTERM), None)  # the default; Python would set it on the main thread only
    os.kill(os.getpid(), signal.SIGTERM)


def _leave_forked_child() -> None:
    global _listener
    listener, _listener = _listener, None
    if listener:
        listener.stop()
        listener.close_pipe()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child)
