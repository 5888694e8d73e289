"""A run's handle for the training thread, which only appends to queues. The `Worker` does the rest."""

import atexit
import contextlib
import functools
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from observatory.core.crash_file import crash_file
from observatory.core.events import DeviceMemory, Event, RunEnd, RunInfo
from observatory.core.findings import Finding, finding
from observatory.core.own_code import cause_of_death
from observatory.core.patching import Patches
from observatory.core.record_format import file_name
from observatory.core.settings import Settings
from observatory.detectors.summary import summarize
from observatory.probes.allocator import AllocatorProbe
from observatory.probes.host import HostProbe
from observatory.probes.interval_stats import IntervalStats
from observatory.probes.timeline import Timeline
from observatory.report.terminal import render
from observatory.runtime import child_process, extensions, fatal_signals, native_crash
from observatory.runtime.inbox import Inbox
from observatory.runtime.worker import Worker

_CLOSE_WAIT = 2.7
_open: list["Run"] = []
_finishing: list[tuple[threading.Thread, float]] = []  # of runs that have ended, and how long each is waited for


class Run:
    def __init__(
        self, info: RunInfo, settings: Settings, folder: Path, device: torch.device, uses_wandb: bool = False
    ) -> None:
        self.info, self.settings, self.folder, self.device = info, settings, folder, device
        self.timeline = Timeline(device, time.perf_counter() - (time.time() - info.started))
        if info.kind != "pipeline":  # whose calls keep their own count
            self.timeline.tally.open()
        self.last_interval: Callable[[], object] | None = None  # emits what its owner still holds, at a sudden end
        self.step: Callable[[], int | None] = lambda: None
        self.lasts_until_exit = False
        self.end_by_owner: Callable[[BaseException | None, bool], None] | None = None  # (error, whether at the exit)
        self.evaluating: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext  # around a pipeline's call
        self.inbox = inbox = Inbox()
        self.emit, self.probe, self.turn_off = inbox.put, inbox.probe, inbox.turn_off
        self.probe_failed = inbox.probe_failed
        self.pid = os.getpid()
        try:
            self.allocator = inbox.probe("The device memory probe", AllocatorProbe.of, device)
            self.host = inbox.probe("The host memory probe", HostProbe, settings.host_memory_limit)
            self.worker = Worker(info, settings, folder, device, self.timeline, self.host, inbox, uses_wandb)
        except BaseException as error:  # such as a Ctrl-C while an exporter is imported
            inbox.end = RunEnd(0.0, "failed", type(error).__name__, None, None)  # for a thread that has started
            self.timeline.close()
            raise
        self._patches = Patches(functools.partial(inbox.turn_off, "Listening for the exit"))
        self.on_end = self._patches.on_undo
        self._crashes = crash_file(folder / file_name(info.rank)) if info.kind == "train" else None
        _open.append(self)
        inbox.probe("Listening for the exit", child_process.on_exit, _exit_with, self._patches)
        if info.kind != "load":  # which is flushed as it goes, and lasts while the script sets up its own handlers
            self.listen_for_sigterm()
        if self._crashes:
            inbox.probe("Listening for a crash", native_crash.note_in, self._crashes, self._patches)

    @property
    def is_open(self) -> bool:
        return self.inbox.end is None and os.getpid() == self.pid

    def listen_for_sigterm(self) -> None:
        """Calling it again covers a handler that the script has set since, as in its own `on_train_begin`."""
        self.probe("Listening for signals", fatal_signals.listen, before_signal, self._crashes)

    def until_exit(self) -> "Run":
        """For a run that no call spans, so that the end of the process is its normal end."""
        self.lasts_until_exit = True
        self.last_interval = lambda: self.emit(self.timeline.cut(IntervalStats(None)))
        return self

    def report(self, found: Finding) -> None:
        self.inbox.findings.append(found)

    def adopt(self, events: Iterable[Event], earlier: Settings | None = None) -> None:
        """Takes over events from before it began, which a run with the settings `earlier` has logged already."""
        self.inbox.adopted_from = earlier
        self.inbox.adopted.extend(events)

    def read_memory(self) -> DeviceMemory | None:
        return self.inbox.probe("The device memory probe", self.allocator.read) if self.allocator else None

    def flush(self) -> None:
        """Returns once all so far is in the record, or after a second."""
        if self.is_open:
            self.worker.flush()

    def close(self, error: BaseException | None = None, epochs: float | None = None) -> None:
        """Completes the record, within three seconds whatever an exporter or the disk does.

        It then waits for the user's `sinks` and `on_finding`, for as long as they make progress.
        """
        fatal_signals.wait_if_terminated()
        terminated = fatal_signals.heard_since(self.info.started)
        if error is None or (isinstance(error, SystemExit) and error.code in (None, 0) and not terminated):
            ended = self.end("finished", None, epochs)
        else:
            ended = self.end("failed", "SIGTERM" if terminated else cause_of_death(error), epochs)
        if ended:
            try:
                self.wait_for_end(time.monotonic() + _CLOSE_WAIT, waits_for_extensions=True)
            finally:
                self.probe("Listening for signals", _release_signals)

    def end(self, status: str, cause: str | None = None, epochs: float | None = None) -> bool:
        """Does not wait. Returns whether the run was still open."""
        if not self.is_open:
            return False
        timeline = self.timeline
        phase = None if cause is None else timeline.failed_in or timeline.phase
        if self.last_interval:
            self.probe("The last interval", self.last_interval)
        self.last_interval, self.step = None, lambda: None
        timeline.close()
        self._patches.undo()
        _finishing[:] = [each for each in _finishing if each[0].is_alive()]
        _finishing.append((self.worker.thread, time.monotonic() + _CLOSE_WAIT))
        self.worker.finish(RunEnd(time.perf_counter() - timeline.origin, status, cause, epochs, phase))
        with contextlib.suppress(ValueError):
            _open.remove(self)
        return True

    def wait_for_end(self, deadline: float, waits_for_extensions: bool = False) -> None:
        worker, wait_budget = self.worker, self.worker.delivery.wait_budget
        if threading.current_thread() is worker.thread:  # gc can finalize a Trainer on any thread
            return
        worker.recorded.wait(_until(deadline))
        began = time.monotonic()
        worker.thread.join(min(_until(deadline), wait_budget.seconds if self.info.is_evaluation else _CLOSE_WAIT))
        wait_budget.spend(time.monotonic() - began)
        if waits_for_extensions and worker.recorded.is_set() and (self.settings.sinks or self.settings.on_finding):
            worker.thread.join(extensions.LONGEST_WAIT)
        self.probe("The summary", self._print_summary)

    def _print_summary(self) -> None:
        totals = self.worker.totals
        news = [found for found in totals.findings if found not in self.worker.already_logged]
        worth_it = self.info.kind == "train" or any(found.severity != "info" for found in news)
        if self.settings.summary and self.info.rank == 0 and worth_it:
            path = {"path": str(self.folder)} if self.folder.exists() else {}
            logged = {(found.code, found.severity) for found in totals.findings if _is_logged(found)}
            with contextlib.suppress(OSError, ValueError):  # a closed pipe, or an ASCII terminal
                print(render(summarize([totals]) | path, brief=True, logged=logged), file=sys.stderr, flush=True)


def open_runs() -> list[Run]:
    return [run for run in _open if run.is_open]


def was_forked_in_a_run() -> bool:
    return any(run.pid != os.getpid() for run in _open)


def _is_logged(found: Finding) -> bool:
    return logging.getLogger("observatory").isEnabledFor(getattr(logging, found.severity.upper()))


def _until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)


def _end_all(outcome: Callable[[Run], tuple[str, str | None]]) -> None:
    deadline = time.monotonic() + _CLOSE_WAIT
    for run in [run for run in open_runs() if run.end(*outcome(run))]:
        run.wait_for_end(deadline)
    for thread, own in list(_finishing):  # an evaluation may not have waited, or a signal has interrupted the wait
        thread.join(_until(min(own, deadline)))


def _release_signals() -> None:
    """Only once the end is written, since the default action would cut it off."""
    if all(run.info.kind == "load" for run in _open):
        fatal_signals.stop_listening()


def before_signal(number: int, is_fatal: bool) -> None:
    if is_fatal:
        _end_all(lambda run: ("killed", signal.Signals(number).name))
    for run in open_runs():  # on disk before the handler runs, since that may end the process
        found = finding("sigterm-handled", run.step(), "A SIGTERM arrived.", "It was left to the script's own handler.")
        run.inbox.once(found.code, found)
        run.flush()


@atexit.register
def _at_exit() -> None:
    # An interactive interpreter keeps its last error too, and lives on.
    _exit_with(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))


def _exit_with(error: BaseException | None) -> None:
    fatal_signals.wait_if_terminated()
    cause = cause_of_death(error) if error and not isinstance(error, SystemExit) else None
    for run in open_runs():
        if run.end_by_owner:
            run.end_by_owner(error if cause else None, True)
    _end_all(lambda run: ("finished", None) if run.lasts_until_exit and not cause else ("failed", cause or "an exit"))
    _release_signals()
