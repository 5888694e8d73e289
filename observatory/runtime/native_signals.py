"""SIGTERM's handler as the C library has it, of which Python's `signal` sees only its own."""

import ctypes
import os
import signal
from typing import Any


def _action() -> "ctypes.Array[ctypes.c_void_p]":
    action = (ctypes.c_void_p * 64)()  # room for any `struct sigaction`, which begins with the handler
    ctypes.CDLL(None).sigaction(int(signal.SIGTERM), None, action)
    return action


def native_handler() -> object:
    """Its address, or None for the default."""
    return _action()[0]


def set_python_handler(handler: Any) -> None:
    """Swaps one for another, and keeps a native handler in front of them, such as faulthandler's."""
    action = _action()
    signal.signal(signal.SIGTERM, handler)
    ctypes.CDLL(None).sigaction(int(signal.SIGTERM), action, None)


def terminate() -> None:
    ctypes.CDLL(None).signal(int(signal.SIGTERM), None)  # the default; Python would set it on the main thread only
    os.kill(os.getpid(), signal.SIGTERM)
