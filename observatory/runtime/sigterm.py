"""Finishes the record at a SIGTERM, which then has the effect that it would have had without us."""

import ctypes
import faulthandler
import os
import select
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

Before = Callable[[bool], None]  # is told whether the process is about to end

_LONGEST_DELAY = 3.0
_heard = 0.0
_forking = threading.local()
_listener: "_Listener | None" = None


class _Wrapper:
    """Runs before the script's own handler."""

    def __init__(self, handler: Any, before: Before) -> None:
        self.handler, self._before = handler, before

    def __call__(self, number: int, frame: FrameType | None) -> None:
        global _heard
        _heard = time.time()
        try:
            self._before(False)
        finally:  # another signal's handler can raise in that wait
            self.handler(number, frame)


class _Listener:
    """For a script without a handler: `faulthandler` writes to a pipe, and a thread ends the process.

    A Python handler would not do. It never runs while the main thread hangs in a collective, and a handler that the
    script sets later would chain to it, where without us it finds `SIG_DFL`.
    """

    def __init__(self, before: Before) -> None:
        self._before, self._is_stopped = before, False
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        threading.Thread(target=self._listen, name="observatory-signal", daemon=True).start()
        file = _File(self._writer)
        faulthandler.register(signal.SIGTERM, file, all_threads=True)  # or it writes nothing on a native thread
        self._file, self._address = weakref.ref(file), _action()[0]

    def has_signal(self, timeout: int | None = 0) -> bool:
        poll = select.poll()
        poll.register(self._reader, select.POLLIN)
        return bool(poll.poll(timeout)) and not self._is_stopped

    def unregister(self, force: bool = False) -> bool:
        """Returns False under a native handler that was set since, which may chain to ours."""
        if self._file() is None:  # the script has used faulthandler for SIGTERM itself
            return True
        action, has_handler = _action(), signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
        if not (force or has_handler or action[0] in (self._address, None)):
            return False
        faulthandler.unregister(signal.SIGTERM)
        if has_handler:  # unregistering has put the default in its place
            _set_action(action)
        return True

    def stop(self) -> None:
        self._is_stopped = True
        os.write(self._writer, b"\0")

    def close_pipe(self) -> None:
        os.close(self._reader)
        os.close(self._writer)

    def _listen(self) -> None:
        if not self.has_signal(None):
            self.close_pipe()
            return
        try:
            threading.Timer(_LONGEST_DELAY, _terminate).start()  # the summary may block, as on a full pipe
            self._before(True)
        finally:
            _terminate()


class _File:
    """`faulthandler` holds the only reference to it, for as long as our registration stands."""

    def __init__(self, descriptor: int) -> None:
        self.fileno = lambda: descriptor


def listen(before: Before) -> None:
    """May be called again, to cover a handler that the script has set since."""
    global _listener
    if sys.platform == "win32":
        return
    handler = signal.getsignal(signal.SIGTERM)
    if callable(handler):
        if not isinstance(handler, _Wrapper):
            _swap_handler(_Wrapper(handler, before))
    elif _action()[0] is None and os.getpid() != 1:  # native code has no handler either; process 1 has no default
        stop_listening()
        _listener = _Listener(before)


def stop_listening() -> None:
    global _listener
    if isinstance(wrapper := signal.getsignal(signal.SIGTERM), _Wrapper):
        _swap_handler(wrapper.handler)
    is_unregistered = _listener is not None and _listener.unregister()
    wait_if_terminated()
    if _listener and is_unregistered:
        listener, _listener = _listener, None
        listener.stop()


def wait_if_terminated() -> None:
    """After a SIGTERM that ends the process, the script must not get past the end of its run, or exit first."""
    if _listener and _listener.has_signal():
        try:
            time.sleep(_LONGEST_DELAY)
        except BaseException:  # torch raises here when the same signal has killed a DataLoader worker
            wait_if_terminated()
        _terminate()


def heard_since(moment: float) -> bool:
    """Whether a SIGTERM has gone to the script's own handler."""
    return _heard >= moment


def _action() -> "ctypes.Array[ctypes.c_void_p]":
    """SIGTERM's `struct sigaction`, which begins with the handler. `signal` does not see those of native code."""
    action = (ctypes.c_void_p * 64)()
    ctypes.CDLL(None).sigaction(int(signal.SIGTERM), None, action)
    return action


def _set_action(action: object) -> None:
    ctypes.CDLL(None).sigaction(int(signal.SIGTERM), action, None)


def _swap_handler(handler: Any) -> None:
    """Keeps a native handler that stands in front of the Python one."""
    if threading.current_thread() is threading.main_thread():
        action = _action()
        signal.signal(signal.SIGTERM, handler)
        _set_action(action)


def _terminate() -> None:
    ctypes.CDLL(None).signal(int(signal.SIGTERM), None)  # the default; Python would set it on the main thread only
    os.kill(os.getpid(), signal.SIGTERM)


def _block_for_fork() -> None:
    """Until a child has let go of our pipe, a SIGTERM for the child would end the parent."""
    _forking.blocked = _listener and signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _unblock() -> None:
    if vars(_forking).pop("blocked", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _leave_forked_child() -> None:
    global _listener
    listener, _listener = _listener, None
    try:
        if listener and listener.unregister(force=True):
            listener.close_pipe()
        stop_listening()
    finally:
        _unblock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block_for_fork, after_in_parent=_unblock, after_in_child=_leave_forked_child)
