"""Tells how a child of `multiprocessing` ends, which it does without atexit, or without a trace of its error."""

import functools
import multiprocessing.util
import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from observatory.core.patching import Call, Patches

OnExit = Callable[[BaseException | None], None]


def on_exit(callback: OnExit, patches: Patches) -> None:
    """`callback` gets the error that ends the process, or None. Only its first call counts."""

    def print_exc(call: Call, /, *args: Any, **kwargs: Any) -> None:
        """In Python 3.13 the finalizers run once the error has been printed and dropped."""
        _, error, trace = sys.exc_info()
        try:
            call(*args, **kwargs)
        finally:
            if trace and trace.tb_frame.f_globals.get("__name__") == BaseProcess.__module__:
                callback(error)

    if multiprocessing.parent_process():
        _add_finalizer(callback, os.getpid())
        patches.hook(traceback, "print_exc", print_exc)


@functools.cache
def _add_finalizer(callback: OnExit, pid: int) -> None:
    multiprocessing.util.Finalize(None, lambda: callback(sys.exc_info()[1]), exitpriority=0)
