"""Where an event goes that no callback or pipeline owns: to the run under way, else to the next one.

Until the next one begins, such events are a run of their own, of the kind `load`, so they can be read if none does.
"""

import contextlib
import logging
import multiprocessing
import os
import threading
import weakref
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
_load_run: Run | None = None
_kept: deque[Event] = deque(maxlen=_MOST_KEPT)
_adopted: weakref.WeakKeyDictionary[Run, list[Event]] = weakref.WeakKeyDictionary()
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
    """Sends an event or a finding to the current run, or keeps it for the next one."""
    global _load_run
    with _lock:
        if (run := current()) is None and _load_run is None and _is_helper():
            _kept.append(event)
            if isinstance(event, Finding) and event.severity != "info":
                logger.warning("Observatory: %s", render_finding(vars(event) | {"ranks": [0]}, 1))
            return
        if run is None:
            if _load_run is None or not _load_run.is_open:
                _kept.clear()
                _load_run = open_run("load", script_name(), settings(), torch.device("cpu"), RankInfo.from_launcher())
                _load_run.until_exit()
            run = _load_run
            _kept.append(event)
    if isinstance(event, Finding):
        run.report(event if event.step else replace(event, step=run.step()))
    else:
        run.emit(event)


def flush() -> None:
    if run := current() or _load_run:
        run.flush()


def begin(open_next: Callable[[], Run]) -> Run:
    """Opens a run, or takes an open one, and gives it what has happened since the last."""
    earlier = _load_run.settings if _load_run else None
    events = _end_load_run()
    run = open_next()
    events += _end_load_run()  # what a run that was discarded for this one has given back
    run.adopt(events, earlier)
    if events:
        _adopted[run] = events
    return run


def discard(run: Run) -> None:
    """Ends a run that has turned out to be none. It leaves no record, and what it had taken over goes to the next."""
    run.worker.discards_record = True
    run.end("finished")
    run.worker.thread.join(1)
    _kept.extend(_adopted.pop(run, ()))


def close() -> None:
    if _load_run:
        _load_run.close()


def observing(name: str, work: Callable[..., T], *args: object) -> T | None:
    """As Run.probe, for hooks that outlive any run."""
    if name in _broken:
        return None
    try:
        return work(*args)
    except Exception as error:
        reraise_if_signalled(error)
        if not is_oom(error):
            _broken.add(name)
            report_failure(name, error)
        return None


def report_failure(name: str, error: Exception) -> None:
    found = failure_of(name, error)
    try:
        tell(found)
    except Exception:
        logger.warning("Observatory: %s", found.message)


def _is_helper() -> bool:
    """Such as a DataLoader's worker. It exits without a hook, so a run of its own would look like a killed job."""
    return multiprocessing.current_process().daemon or _was_forked_installed or was_forked_in_a_run()


def _end_load_run() -> list[Event]:
    global _load_run
    with _lock:
        load_run, _load_run, events = _load_run, None, list(_kept)
        _kept.clear()
    if load_run is None:
        return events
    if not load_run.is_open:
        return []
    load_run.worker.discards_record = True
    load_run.end("finished")
    load_run.worker.recorded.wait(1)
    events += [found for found in load_run.worker.totals.findings if found.code not in CATALOG]  # the user's own
    traced = load_run.worker.delivery.traces
    return [replace(event, traced=traced) if isinstance(event, Move) else event for event in events]


def _leave_forked_child() -> None:
    global _lock, _load_run, _was_forked_installed
    _lock, _load_run, _was_forked_installed = threading.RLock(), None, installed.keywords is not None
    _kept.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child)
