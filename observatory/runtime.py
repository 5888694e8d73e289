"""Wires one run: probes, a bounded queue, diagnosis and sinks. One background thread does all after the queue."""

import contextlib
import logging
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from observatory.core.events import Event, Interval, Plan, Reading, RunEnd, RunInfo
from observatory.core.findings import CATALOG, Finding, finding
from observatory.core.oom import is_oom
from observatory.core.settings import Settings
from observatory.core.text import describe
from observatory.diagnosis.measurements import Measurements
from observatory.diagnosis.nonfinite import NonFiniteLosses
from observatory.diagnosis.summary import RankTotals, summarize
from observatory.probes import nvml
from observatory.probes.allocator import AllocatorProbe
from observatory.probes.host import HostProbe
from observatory.probes.timeline import Pending, Timeline
from observatory.report.terminal import render, render_finding
from observatory.sinks.base import Sink
from observatory.sinks.configured import destination, exporters
from observatory.sinks.record import RecordSink

T = TypeVar("T")
logger = logging.getLogger("observatory")

QUEUE_LENGTH = 20_000
_TICK = 0.2
_DEVICE_WAIT = 0.5
_EXPORT_WAIT = 2.0
_CLOSE_WAIT = 2.7
_RECORD = "the record"
_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}


class Run:
    def __init__(
        self, info: RunInfo, settings: Settings, folder: Path, device: torch.device, uses_wandb: bool = False
    ) -> None:
        self.info, self.settings, self.folder, self.device = info, settings, folder, device
        self.timeline = Timeline(device, time.perf_counter() - (time.time() - info.started))
        self._queue: deque[Pending | Plan] = deque()
        self._findings: deque[Finding] = deque()
        self._dropped = 0
        self._complained: dict[str, object] = {}
        self._off: set[str] = set()
        self._pid = os.getpid()
        self._end: RunEnd | None = None
        self._ending = threading.Event()
        self._totals = RankTotals(info)
        self._measurements = Measurements()
        self._losses = NonFiniteLosses()
        self._nvml: nvml.NvmlProbe | None = None
        self._nvml_asked = False
        self.allocator = self.probe("The device memory probe", AllocatorProbe.of, device)
        self.host = self.probe("The host memory probe", HostProbe, settings.host_memory_limit)
        self._sinks: dict[str, Sink] = {}
        wanted = {_RECORD: partial(RecordSink, folder, info, settings.sample_interval)}
        for name, open_sink in (wanted | exporters(info, settings, uses_wandb)).items():
            try:
                self._sinks[name] = open_sink(partial(self._export_failed, name))
            except Exception as error:
                self._export_failed(name, describe(error))
        self._thread = threading.Thread(target=self._work, name="observatory", daemon=True)
        self._thread.start()

    def emit(self, item: Pending | Plan) -> None:
        if len(self._queue) < QUEUE_LENGTH:
            self._queue.append(item)
        else:
            self._dropped += 1

    def report(self, found: Finding) -> None:
        self._findings.append(found)

    def probe(self, name: str, read: Callable[..., T], *args: object) -> T | None:
        """Calls something that only observes. If it raises it is turned off, unless memory was merely short."""
        if name in self._off:
            return None
        try:
            return read(*args)
        except Exception as error:
            if not is_oom(error):
                self.turn_off(name, error)
            return None

    def turn_off(self, name: str, error: Exception) -> None:
        self._off.add(name)
        logger.debug("%s failed", name, exc_info=error)
        message = f"{name} failed: {describe(error)} ({_origin(error)})."
        self._once(name, finding("probe-failed", None, message, "It is off for the rest of this run.", part=name))

    def close(self, error: BaseException | None = None, epochs: float | None = None) -> None:
        """Returns with the record whole, and within three seconds whatever an exporter or the disk does."""
        if self._end or os.getpid() != self._pid:
            return
        self.timeline.close()
        cause = None if error is None else f"{type(error).__name__} at {_origin(error)}"
        self._end = RunEnd(self._now(), "failed" if cause else "finished", cause, epochs)
        self._ending.set()
        if threading.current_thread() is not self._thread:  # gc can finalize a Trainer on any thread
            self._thread.join(_CLOSE_WAIT)
            self.probe("The summary", self._print_summary)

    def _now(self) -> float:
        return time.perf_counter() - self.timeline.origin

    def _once(self, subject: str, found: Finding) -> None:
        if self._complained.setdefault(subject, found) is found:
            self.report(found)

    def _export_failed(self, name: str, reason: str) -> None:
        target = destination(name)
        message = f"Could not write to {target}: {reason.rstrip('.')}."
        self._once(target, finding("export-failed", None, message, "Training goes on.", sink=target))

    def _print_summary(self) -> None:
        worth_it = self.info.kind == "train" or any(found.severity != "info" for found in self._totals.findings)
        if self.settings.summary and self.info.rank == 0 and worth_it:
            path = {"path": str(self.folder)} if self.folder.exists() else {}
            with contextlib.suppress(OSError, ValueError):  # a closed pipe, or an ASCII terminal
                print(render(summarize([self._totals]) | path, most_per_code=2), file=sys.stderr, flush=True)

    # The rest runs on the background thread.

    def _work(self) -> None:
        self.probe("Choosing the device", self._adopt_device)
        due = 0.0
        while not self._ending.is_set():
            with contextlib.suppress(MemoryError):  # the host's limit can strike any thread
                readings = [self._reading()] if self._now() >= due else []
                due = self._now() + self.settings.sample_interval if readings else due
                self._deliver([*self._drain(), *readings])
            self._ending.wait(_TICK)
        self._finish()

    def _adopt_device(self) -> None:
        # A new thread starts on device 0, and timing an event from there would create a context on it.
        if self.timeline.device and self.device.index:
            torch.accelerator.set_device_index(self.device.index)

    def _finish(self) -> None:
        assert self._end
        deadline = time.monotonic() + _EXPORT_WAIT
        events = self._drain()
        while self._queue and time.monotonic() < deadline - _EXPORT_WAIT + _DEVICE_WAIT:
            time.sleep(0.002)
            events += self._drain()
        self._deliver([*events, *self._drain(wait_for_device=False), self._reading(), self._end])
        if self._nvml:
            self._nvml.close()
        closing = {name: self._closer(name) for name in list(self._sinks) if name != _RECORD}
        for name, closed in closing.items():
            if not closed.wait(max(deadline - time.monotonic(), 0.2 / len(closing))):
                self._export_failed(name, f"it had not taken the last data {_EXPORT_WAIT:g} s after the run's end")
        self._deliver(self._drain())

    def _closer(self, name: str) -> threading.Event:
        sink, closed = self._sinks.pop(name), threading.Event()

        def close() -> None:
            try:
                sink.close()
            except Exception as error:
                self._export_failed(name, describe(error))
            closed.set()

        with contextlib.suppress(RuntimeError):  # no new threads while the interpreter shuts down
            threading.Thread(target=close, name="observatory-close", daemon=True).start()
        return closed

    def _drain(self, wait_for_device: bool = True) -> list[Event]:
        events: list[Event] = []
        for _ in range(len(self._queue)):
            item = self._queue[0]
            if isinstance(item, Pending) and wait_for_device and not item.ready():
                break
            self._queue.popleft()
            event = self.probe("The timeline", item.resolve) if isinstance(item, Pending) else item
            events += [event] if event else []
            if isinstance(event, Interval) and (found := self._losses.check(event)):
                events.append(found)
        # Findings are taken last, so that a step never gets ahead of its own.
        return events + [self._findings.popleft() for _ in range(len(self._findings))]

    def _reading(self) -> Reading:
        host = self.probe("The host memory probe", self.host.read) if self.host else None
        gpu, throttled = self.probe("The NVML probe", self._read_gpu) or ({}, {})
        return Reading(self._now(), host, gpu, throttled, self._dropped)

    def _read_gpu(self) -> tuple[dict[str, float], dict[str, bool]]:
        if not self._nvml_asked and (uuid := nvml.uuid_of(self.device)):
            self._nvml_asked, self._nvml = True, nvml.NvmlProbe.open(uuid)
        return self._nvml.read() if self._nvml else ({}, {})

    def _deliver(self, events: Sequence[Event]) -> None:
        if not events:
            return
        exported = len(self._sinks) > (_RECORD in self._sinks)
        points = self.probe("Metrics", self._measurements.points, events) if exported else None
        for name, sink in list(self._sinks.items()):
            try:
                sink.write(events, points or [])
            except MemoryError:
                continue
            except Exception as error:
                self._export_failed(name, describe(error))
                self._closer(name)
        for event in events:
            self._totals.add(event)
            if isinstance(event, Finding):
                self.probe("Logging", self._log, event)

    def _log(self, found: Finding) -> None:
        if self.info.rank == 0 or not CATALOG[found.code].on_every_rank:
            ranks = 1 if CATALOG[found.code].on_every_rank else self.info.world_size
            text = render_finding(asdict(found) | {"ranks": [self.info.rank]}, ranks)
            logger.log(_LEVELS[found.severity], "Observatory: %s", text)


def _origin(error: BaseException) -> str:
    frames = list(traceback.walk_tb(error.__traceback__))
    return f"{Path(frames[-1][0].f_code.co_filename).name}:{frames[-1][1]}" if frames else "an unknown line"
