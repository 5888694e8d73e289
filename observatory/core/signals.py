"""Telling what a user's signal handler raised from a fault of the code that it interrupted."""

import functools
import signal
import traceback
from types import CodeType
from typing import Any


def reraise_if_signalled(error: Exception) -> None:
    """For each place that swallows errors: a handler runs in whatever code the main thread is in, ours too."""
    handlers = {_code_of(handler) for handler in map(signal.getsignal, signal.valid_signals()) if callable(handler)}
    if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
