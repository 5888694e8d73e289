"""Where an event goes that no callback or pipeline owns: to the run under way, else to the next one.

Until the next one begins, such events are a run of their own, of the kind `load`, so they can be read if none does.
"""

import contextlib
import logging
import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import torch

from observatory.core.events import Event, Move
from observatory.core.findings import CATALOG, Finding
from observatory.core.oom import is_oom
from observatory.core.settings import Settings
from observatory.core.signals import reraise_if_signalled
from observatory.report.terminal import render_finding
from observatory.runtime import installed
from observatory.runtime.identity import RankInfo, open_run, script_name
from observatory.runtime.inbox import failure_of
from observatory.runtime.run import Run, open_runs, was_forked_in_a_run

T = TypeVar("T")
logger = logging.getLogger("observatory")

_MOST_KEPT = 10_000
_lock = threading.RLock()
_prelude: Run | None = None
_kept: deque[Event] = deque(maxlen=_MOST_KEPT)
_busy: list[Run] = []
_broken: set[str] = set()
_was_forked_installed = False


def current() -> Run | None:
    """A pipeline's run counts only while the pipeline is at work."""
    runs = [run for run in open_runs() if run.info.kind not in ("load", "pipeline")]
    return next((run for run in reversed(runs + _busy) if run.is_open), None)


@contextlib.contextmanager
def working_in(run: Run) -> Iterator[None]:
    _busy.append(run)
    try:
        yield
    finally:
        _busy.remove(run)


def settings() -> Settings:
    run = current()
    return run.settings if run else installed.settings()


def tell(event: Event) -> None:
    global _prelude
    with _lock:
        if (run := current()) is None and _prelude is None and _is_helper():
            _kept.append(event)
            if isinstance(event, Finding) and event.severity != "info":
                logger.warning("Observatory: %s", render_finding(vars(event) | {"ranks": [0]}, 1))
            return
        if run is None:
            if _prelude is None or not _prelude.is_open:
                _kept.clear()
                _prelude = open_run("load", script_name(), settings(), torch.device("cpu"), RankInfo.from_launcher())
                _prelude.until_exit()
            run = _prelude
            _kept.append(event)
    if isinstance(event, Finding):
        run.report(event if event.step else replace(event, step=run.step()))
    else:
        run.emit(event)


def flush() -> None:
    if run := current() or _prelude:
        run.flush()


def begin(open_next: Callable[[], Run]) -> Run:
    """Opens a run, or takes an open one, and gives it what has happened since the last."""
    earlier = _prelude.settings if _prelude else None
    events = _end_prelude()
    run = open_next()
    run.adopt(events, earlier)
    return run


def close() -> None:
    if _prelude:
        _prelude.close()


def observing(part: str, work: Callable[..., T], *args: object) -> T | None:
    """As Run.probe, for hooks that outlive any run."""
    if part in _broken:
        return None
    try:
        return work(*args)
    except Exception as error:
        reraise_if_signalled(error)
        if not is_oom(error):
            _broken.add(part)
            report_failure(part, error)
        return None


def report_failure(part: str, error: Exception) -> None:
    found = failure_of(part, error)
    try:
        tell(found)
    except Exception:
        logger.warning("Observatory: %s", found.message)


def _is_helper() -> bool:
    """Such as a DataLoader's worker. It ends without a word, so a run of its own would pass for the job, killed."""
    return multiprocessing.current_process().daemon or _was_forked_installed or was_forked_in_a_run()


def _end_prelude() -> list[Event]:
    global _prelude
    with _lock:
        prelude, _prelude, events = _prelude, None, list(_kept)
        _kept.clear()
    if prelude is None:
        return events
    if not prelude.is_open:
        return []
    prelude.worker.discards_record = True
    prelude.end("finished")
    prelude.worker.recorded.wait(1)
    events += [found for found in prelude.worker.totals.findings if found.code not in CATALOG]  # the user's own
    traced = prelude.worker.delivery.traces
    return [replace(event, traced=traced) if isinstance(event, Move) else event for event in events]


def _leave_forked_child() -> None:
    global _lock, _prelude, _was_forked_installed
    _lock, _prelude, _was_forked_installed = threading.RLock(), None, installed.keywords is not None
    _kept.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child)
