"""`observatory.log` and `observatory.span`. They find the run under way, and import no torch."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Any, Protocol


class Logbook(Protocol):
    """A run's own. Any thread may call it, and it never raises."""

    thread: threading.Thread  # that trains

    def log(self, values: object) -> None: ...

    def add_span(self, name: object, began: float, ended: float) -> None: ...


open_logbooks: list[Logbook] = []


def log(values: Mapping[str, Any]) -> None:
    """Records your own numbers under the current step, and sends them to every sink.

    It does not wait for a device, and any thread may call it. Outside a run it does nothing.

    Args:
        values: Numbers, or tensors of one element, by name. Within a step, the last value of a name counts.

    Example:
        ```python
        observatory.log({"reward": reward.mean(), "accepted": 12})
        ```
    """
    if logbook := _current():
        logbook.log(values)


def span(name: str) -> "contextlib._GeneratorContextManager[None]":
    """Times a block, or each call of a function, on the host's clock and under the step in which it ends.

    Any thread may use it. Outside a run it does nothing.

    Args:
        name: What the block does. Keep the step and other changing values out of it.

    Example:
        ```python
        with observatory.span("rollout"):
            completions = generate(prompts)
        ```
    """
    return _span(name)


@contextlib.contextmanager
def _span(name: str) -> Iterator[None]:
    logbook = _current()
    began = perf_counter() if logbook else 0.0
    try:
        yield
    finally:
        if logbook:
            logbook.add_span(name, began, perf_counter())


def _current() -> Logbook | None:
    """This thread's innermost run, else the latest. Compiled code must not depend on either."""
    compiler = sys.modules.get("torch.compiler")
    if (compiler and compiler.is_dynamo_compiling()) or not (logbooks := open_logbooks[::-1]):
        return None
    thread = threading.current_thread()
    return next((each for each in logbooks if each.thread is thread), logbooks[0])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=open_logbooks.clear)  # as in a DataLoader's worker
