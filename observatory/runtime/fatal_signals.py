"""Finishes the record at a signal that ends the process, which then has the effect that it would have without us."""

import ctypes
import faulthandler
import os
import select
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from observatory.core.crash_file import OFFSETS

Before = Callable[[int, bool], None]  # is told the signal, and whether the process is about to end

_LONGEST_DELAY = 3.0
_SENT_TO_JOBS = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", *OFFSETS)
_heard = 0.0
_forking = threading.local()
_listeners: list["_Listener"] = []


class OwnHandler:
    """A Python handler of ours."""


class _Wrapper(OwnHandler):
    """Runs before the script's own handler of SIGTERM."""

    def __init__(self, handler: Any, before: Before) -> None:
        self.handler, self._before = handler, before

    def __call__(self, number: int, frame: FrameType | None) -> None:
        global _heard
        _heard = time.time()
        try:
            self._before(number, False)
        finally:  # another signal's handler can raise in that wait
            self.handler(number, frame)


class _Listener:
    """For signals without a handler: `faulthandler` writes to a pipe for each, and a thread ends the process.

    A Python handler would not do. It never runs while the main thread hangs in a collective, and a handler that the
    script sets later would chain to it, where without us it finds `SIG_DFL`.

    That thread needs the GIL. So a signal that is meant for a stuck process only marks `crashes`, and ends it at once.
    """

    def __init__(self, numbers: Sequence[int], before: Before, crashes: Path | None) -> None:
        self._before, self._is_stopped = before, False
        self._pipes = {number: os.pipe() for number in numbers}
        self.registered: dict[int, tuple[weakref.ref[File], int | None]] = {}  # with the handler's address
        threading.Thread(target=self._listen, name="observatory-signal", daemon=True).start()
        for number, (_, writer) in self._pipes.items():
            os.set_blocking(writer, False)
            offset = OFFSETS.get(signal.Signals(number).name)
            if file := File.opened(crashes, offset) if crashes and offset else File(writer):
                # Without all_threads it writes nothing on a native thread.
                faulthandler.register(number, file, all_threads=True, chain=bool(offset))
                self.registered[number] = weakref.ref(file), action_of(number)[0]

    def arrived(self, timeout: int | None = 0) -> int | None:
        poll = select.poll()
        for reader, _ in self._pipes.values():
            poll.register(reader, select.POLLIN)
        ready = dict(poll.poll(timeout))
        return None if self._is_stopped else next((n for n, pipe in self._pipes.items() if pipe[0] in ready), None)

    def unregister(self, number: int, force: bool = False) -> None:
        """Not under a native handler that was set since, which may chain to ours."""
        if number not in self.registered:
            return
        file, address = self.registered[number]
        if file() is not None:  # else the script has used faulthandler for this signal itself
            action, has_handler = action_of(number), signal.getsignal(number) is not signal.SIG_DFL
            if not (force or has_handler or action[0] in (address, None)):
                return
            faulthandler.unregister(number)
            if has_handler:  # unregistering has put the default in its place
                set_action(number, action)
        del self.registered[number]

    def stop(self) -> None:
        self._is_stopped = True
        os.write(next(iter(self._pipes.values()))[1], b"\0")

    def close_pipes(self) -> None:
        for reader, writer in self._pipes.values():
            os.close(reader)
            os.close(writer)

    def _listen(self) -> None:
        if number := self.arrived(None):
            end_by(number, self._before)
        else:
            self.close_pipes()


class File:
    """`faulthandler` holds the only reference to it, for as long as our registration stands."""

    def __init__(self, descriptor: int) -> None:
        self.fileno = lambda: descriptor

    @classmethod
    def opened(cls, path: Path, offset: int = 0) -> "File | None":
        try:
            file = cls(descriptor := os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))
            weakref.finalize(file, os.close, descriptor).atexit = False
            os.lseek(descriptor, offset, os.SEEK_SET)
        except OSError:  # the record's own failure is reported
            return None
        return file


def listen(before: Before, crashes: Path | None) -> None:
    """Without a file for crashes, only for SIGTERM. Calling it again covers a handler that the script has set since."""
    if sys.platform == "win32":
        return
    handler = signal.getsignal(signal.SIGTERM)
    if callable(handler) and not isinstance(handler, OwnHandler):
        _swap_handler(_Wrapper(handler, before))
    numbers = [signal.SIGTERM, *(signal.Signals[name] for name in _SENT_TO_JOBS if crashes)]
    free = [number for number in numbers if action_of(number)[0] is None]  # native code has no handler either
    if free and os.getpid() != 1:  # which has no default
        leave(*free)
        _listeners.append(_Listener(free, before, crashes))


def leave(*numbers: int) -> None:
    """Stops listening for these."""
    for listener in list(_listeners):
        for number in numbers:
            listener.unregister(number)
        wait_if_terminated()
        if not listener.registered and listener in _listeners:
            _listeners.remove(listener)
            listener.stop()


def stop_listening() -> None:
    if isinstance(wrapper := signal.getsignal(signal.SIGTERM), _Wrapper):
        _swap_handler(wrapper.handler)
    leave(*_registered())


def wait_if_terminated() -> None:
    """After a signal that ends the process, the script must not get past the end of its run, or exit first."""
    if number := next(filter(None, (listener.arrived() for listener in list(_listeners))), None):
        try:
            time.sleep(_LONGEST_DELAY)
        except BaseException:  # torch raises here when the same signal has killed a DataLoader worker
            wait_if_terminated()
        _terminate(number)


def heard_since(moment: float) -> bool:
    """Whether a SIGTERM has gone to the script's own handler."""
    return _heard >= moment


def end_by(number: int, before: Before) -> None:
    """Ends the process as that signal's default does."""
    try:
        threading.Timer(_LONGEST_DELAY, _terminate, [number]).start()  # the summary may block, as on a full pipe
        before(number, True)
    finally:
        _terminate(number)


def action_of(number: int) -> "ctypes.Array[ctypes.c_void_p]":
    """A signal's `struct sigaction`, which begins with the handler. `signal` does not see those of native code."""
    action = (ctypes.c_void_p * 64)()
    ctypes.CDLL(None).sigaction(int(number), None, action)
    return action


def set_action(number: int, action: object) -> None:
    ctypes.CDLL(None).sigaction(int(number), action, None)


def _registered() -> list[int]:
    return [number for listener in list(_listeners) for number in list(listener.registered)]


def _swap_handler(handler: Any) -> None:
    """Keeps a native handler that stands in front of the Python one."""
    if threading.current_thread() is threading.main_thread():
        action = action_of(signal.SIGTERM)
        signal.signal(signal.SIGTERM, handler)
        set_action(signal.SIGTERM, action)


def _terminate(number: int) -> None:
    ctypes.CDLL(None).signal(int(number), None)  # the default; Python would set it on the main thread only
    os.kill(os.getpid(), number)
    if os.getpid() == 1:  # which the kernel spares
        os._exit(128 + number)


def _block_for_fork() -> None:
    """Until a child has let go of our pipes, a signal for the child would end the parent."""
    if numbers := _registered():
        _forking.blocked = set(numbers) - signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def _unblock() -> None:
    if numbers := vars(_forking).pop("blocked", None):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def _leave_forked_child() -> None:
    listeners, _listeners[:] = list(_listeners), []
    try:
        for listener in listeners:
            for number in list(listener.registered):
                listener.unregister(number, force=True)
            listener.close_pipes()
        stop_listening()
    finally:
        _unblock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block_for_fork, after_in_parent=_unblock, after_in_child=_leave_forked_child)
