"""Keeps what OpenTelemetry does for us away from the user's random numbers and forked workers."""

import logging
import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from observatory.core.patching import Call, Patches
from observatory.core.privacy import describe

logger = logging.getLogger("observatory")

_RESERVOIRS = "opentelemetry.sdk.metrics._internal.exemplar.exemplar_reservoir"
_OWN_RANDOM = random.SystemRandom()
_FORK_SUPPORT = "GRPC_ENABLE_FORK_SUPPORT"


class _OnThisThread(threading.local):
    is_ours = False


_thread = _OnThisThread()


def keep_jitter_apart(module: str) -> None:
    """An exporter draws the pause before a retry from the global `random`."""
    if getattr(sys.modules.get(module), "random", None) is random:
        vars(sys.modules[module])["random"] = _OWN_RANDOM


def keep_exemplars_apart() -> None:
    """The SDK picks them with the global `random`. It goes on doing so for all but the calling thread."""
    _thread.is_ours = True
    if getattr(sys.modules.get(_RESERVOIRS), "randrange", None) == random.randrange:
        vars(sys.modules[_RESERVOIRS])["randrange"] = _randrange


def _randrange(*bounds: int) -> int:
    return (_OWN_RANDOM if _thread.is_ours else random).randrange(*bounds)


@contextmanager
def without_sdk_fork_handlers() -> Iterator[None]:
    """What the SDK builds here is not started again in a forked worker, which would export a stale copy.

    Its handlers also outlive their objects, and before 1.45 each then prints a traceback in every worker.
    """
    building = threading.get_ident()

    def register(call: Call, /, **handlers: Any) -> None:
        module = getattr(handlers.get("after_in_child"), "__module__", None) or ""
        if threading.get_ident() != building or not module.startswith("opentelemetry.sdk."):
            call(**handlers)

    with Patches(lambda error: logger.debug("Hooking os.register_at_fork failed: %s", describe(error))) as patches:
        if hasattr(os, "register_at_fork"):
            patches.hook(os, "register_at_fork", register)
        yield


@contextmanager
def without_grpc_fork_handlers() -> Iterator[None]:
    """gRPC's fork handlers crash a DataLoader worker that is forked during an export.

    gRPC reads the variable once, for the first channel of the process, so subprocesses need not inherit it.
    """
    if _FORK_SUPPORT in os.environ:
        yield
        return
    os.putenv(_FORK_SUPPORT, "0")  # not os.environ, which another thread may be copying
    try:
        yield
    finally:
        os.unsetenv(_FORK_SUPPORT)
