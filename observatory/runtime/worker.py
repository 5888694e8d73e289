"""The background thread: resolves events, reads the host and NVML, diagnoses, and delivers."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from observatory.core.events import Event, HostMemory, Interval, Reading, RunEnd, RunInfo
from observatory.core.findings import CATALOG, Finding, FirstTime
from observatory.core.profile_request import ProfileRequest, request_file
from observatory.core.settings import Settings
from observatory.detectors.bottlenecks import BottleneckDetector
from observatory.detectors.divergence import Divergence
from observatory.detectors.nonfinite import NonFiniteLosses
from observatory.detectors.spikes import LossSpikes
from observatory.detectors.totals import RankTotals
from observatory.probes import nvml, streams
from observatory.probes.host import HostProbe
from observatory.probes.timeline import Timeline
from observatory.report.brief import keep_at_end
from observatory.report.terminal import render_finding
from observatory.runtime.delivery import EXPORT_WAIT, Delivery
from observatory.runtime.extensions import Extensions
from observatory.runtime.inbox import Inbox
from observatory.runtime.slow_steps import SlowSteps
from observatory.runtime.watchdog import Watchdog

logger = logging.getLogger("observatory")

TICK = 0.4  # twice this must stay within the second in which the record is on disk
_SETTLED_AFTER = 3.0  # seconds. Then it wakes half as often, since each time the training thread loses its caches.
_DEVICE_WAIT = 0.5
_FLUSH_WAIT = 1.0
_HEARTBEAT_EVERY = 30.0  # seconds, however long a step or `sample_interval` is
_NOTABLE_GROWTH = 0.02  # of the host's limit
_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
_INTERNAL_FAULTS = ("export-failed", "probe-failed", "extension-failed")
_SLOW_STEPS = "Watching for slow steps"
_first_in_process = FirstTime()


class Worker:
    def __init__(
        self,
        info: RunInfo,
        settings: Settings,
        folder: Path,
        device: torch.device,
        timeline: Timeline,
        host: HostProbe | None,
        inbox: Inbox,
        uses_wandb: bool,
    ) -> None:
        self._info, self._settings, self._device, self._timeline = info, settings, device, timeline
        self._host, self._inbox, self._probe = host, inbox, inbox.probe
        self.totals = RankTotals(info)
        self.watchdog = Watchdog(timeline, self.totals, settings.stall_after)
        self.delivery = Delivery(self.totals, settings, folder, inbox, uses_wandb)
        self._extensions = Extensions(info, settings, inbox)
        self.discards_record = False
        self.already_logged: list[Finding] = []
        self.recorded = threading.Event()  # the end is in the record, though exporters may still be at it
        self.spikes, self._bottlenecks = LossSpikes(), BottleneckDetector(self.totals)
        self.slow_steps = SlowSteps(timeline)
        self.profile_requests: deque[ProfileRequest] = deque(maxlen=8)
        self._folder = folder
        self._request_file = request_file(folder, info.rank) if info.kind == "train" else None
        self._of_steps = {
            "Watching for a non-finite loss": NonFiniteLosses().detect,
            "Watching for loss spikes": self.spikes.detect,
            "Watching for divergence": Divergence().detect,
            _SLOW_STEPS: self.slow_steps.detect,
        }
        self._nvml: nvml.NvmlProbe | None = None
        self._nvml_asked = False
        self._last_reading: Reading | None = None
        self._private_then = 0
        self._heartbeat_due = _HEARTBEAT_EVERY
        self._wake, self._is_nudged = threading.Event(), False
        self._flushes: list[threading.Event] = []
        self.thread = threading.Thread(target=self._work, name="observatory", daemon=True)
        self.thread.start()

    def flush(self) -> None:
        self._flushes.append(done := threading.Event())
        self._wake.set()
        done.wait(_FLUSH_WAIT)

    def nudge(self) -> None:
        """Wakes the thread at a time when taking the GIL costs little. It then waits longer for the next nudge."""
        self._is_nudged = True
        self._wake.set()

    def finish(self, end: RunEnd) -> None:
        self._inbox.end = end
        self._wake.set()

    def _now(self) -> float:
        return time.perf_counter() - self._timeline.origin

    def _work(self) -> None:
        if self._timeline.device:
            self._probe("Choosing the device", streams.prepare_thread, self._device)
        while self._inbox.end is None:
            self._wake.clear()
            flushes, self._flushes = self._flushes, []
            with contextlib.suppress(MemoryError):  # the host's limit can strike any thread
                self._tick(thorough=bool(flushes))
            for done in flushes:
                done.set()
            if self._inbox.end is None and not self._flushes:
                pause = 2 * TICK if self._is_nudged or self._now() > _SETTLED_AFTER else TICK
                sooner = self._probe(_SLOW_STEPS, self.slow_steps.sample, self.watchdog.stalled)
                self._wake.wait(min(pause, sooner or pause))
        self._finish(self._inbox.end)

    def _tick(self, thorough: bool) -> None:
        self._deliver_adopted()
        events = self._drain_all() if thorough else self._drain()
        self._accumulate(events)
        later: list[Event] = []
        if stall := self._probe("Watching for a stall", self.watchdog.check):
            later.append(stall)
        if self._is_reading_due(is_idle=not events):
            reading = self._reading()
            later += [reading, *self._diagnose(reading)]
        later += self._extensions.detect([*events, *later])
        self._accumulate(later)
        self._deliver([*events, *later])
        if self._request_file and (request := ProfileRequest.take(self._request_file)):
            self.profile_requests.append(request)

    def _finish(self, end: RunEnd) -> None:
        deadline = time.monotonic() + EXPORT_WAIT
        if self.discards_record:  # first, or whoever follows it could read that the job has finished
            self.delivery.discard_record()
        self._deliver_adopted()
        events = [*self._drain_all(), *self._drain(wait_for_device=False), self._reading()]
        events += self._judge_step(end)
        self._accumulate([*events, end])
        detected = [*self._extensions.detect([*events, end]), *self._drain()]
        self._accumulate(detected)
        self._deliver([*events, *detected])
        self._write([*self._diagnose(end), end])  # not logged, since the summary follows
        self._probe("The summary", keep_at_end, self._folder, self.totals)
        self.recorded.set()
        if self._nvml:
            self._nvml.close()
        for close in (self.delivery.close_first, self.delivery.close_last):
            close(deadline)
            self._deliver_failures(end)
        self._extensions.close(lambda: self._deliver_failures(end))

    def _deliver_failures(self, end: RunEnd) -> None:
        """What went wrong while the sinks were closed."""
        events = self._drain()
        if self._inbox.dropped != self.totals.dropped:
            events.append(Reading(end.at, dropped=self._inbox.dropped, phase=end.phase))
        self._accumulate(events)
        self._deliver(events)

    def _drain_all(self) -> list[Event]:
        events, deadline = self._drain(), time.monotonic() + _DEVICE_WAIT
        while self._inbox.queue and time.monotonic() < deadline:
            time.sleep(0.002)
            events += self._drain()
        return events

    def _drain(self, wait_for_device: bool = True) -> list[Event]:
        queue, findings = self._inbox.queue, self._inbox.findings
        events: list[Event] = []
        for _ in range(len(queue)):
            item: Any = queue[0]
            unresolved = hasattr(item, "resolve")
            if unresolved and wait_for_device and not item.ready():
                break
            queue.popleft()
            if (event := self._probe("The timeline", item.resolve) if unresolved else item) is None:
                self._inbox.dropped += 1
                continue
            events.append(event)
            events += self._judge_step(event)
        # Findings are taken last, so that a step never gets ahead of its own.
        return events + [findings.popleft() for _ in range(len(findings))]

    def _judge_step(self, event: Event) -> list[Finding]:
        return [found for name, detect in self._of_steps.items() if (found := self._probe(name, detect, event))]

    def _diagnose(self, event: Event) -> list[Finding]:
        return self._probe("Diagnosis", self._bottlenecks.detect, event) or []

    def _is_reading_due(self, is_idle: bool) -> bool:
        """Also when the phase or the memory has moved, so that a killed run's record tells where it was."""
        last = self._last_reading
        if last is None or self._now() - last.at >= self._settings.sample_interval:
            return True
        if last.stalled != self.watchdog.stalled or (is_idle and last.phase != self._timeline.phase):
            return True
        return bool(last.host and self._private_bytes() - self._private_then > _NOTABLE_GROWTH * last.host.limit)

    def _private_bytes(self) -> int:
        return (self._host and self._probe("The host memory probe", self._host.private_bytes)) or 0

    def _reading(self) -> Reading:
        host: HostMemory | None = self._probe("The host memory probe", self._host.read) if self._host else None
        gpu, throttled = self._probe("The NVML probe", self._read_gpu) or ({}, {})
        phase, stalled = self._timeline.phase, self.watchdog.stalled
        self._private_then = self._private_bytes()
        self._last_reading = Reading(self._now(), host, gpu, throttled, self._inbox.dropped, phase, stalled)
        return self._last_reading

    def _read_gpu(self) -> tuple[dict[str, float], dict[str, bool]]:
        if not self._nvml_asked and (uuid := nvml.uuid_of(self._device)):
            self._nvml_asked, self._nvml = True, nvml.NvmlProbe.open(uuid)
        return self._nvml.read() if self._nvml else ({}, {})

    def _deliver_adopted(self) -> None:
        adopted = self._inbox.adopted
        if events := [adopted.popleft() for _ in range(len(adopted))]:
            self._accumulate(events)
            self.delivery.write(events)
            self._extensions.catch_up(events, self._inbox.adopted_from)

    def _write(self, events: Sequence[Event]) -> None:
        self.delivery.write(events)
        self._extensions.write(events)

    def _accumulate(self, events: Sequence[Event]) -> None:
        self._probe("Summing up", self._sum_up, events)

    def _sum_up(self, events: Sequence[Event]) -> None:
        for event in events:
            self.totals.add(event)
            if isinstance(event, Interval):
                self.watchdog.timeout.update(event)

    def _deliver(self, events: Sequence[Event]) -> None:
        if events or self._now() >= self._heartbeat_due:
            self._heartbeat_due = self._now() + _HEARTBEAT_EVERY
            self._write(events)
        for event in events:
            if isinstance(event, Finding):
                self._probe("Logging", self._log, event)

    def _log(self, found: Finding) -> None:
        """An internal fault is in each record, and need not be logged again by each of many evaluations."""
        is_repeated = found.code in _INTERNAL_FAULTS and not _first_in_process(str(found.evidence))
        on_every_rank = found.code in CATALOG and CATALOG[found.code].on_every_rank
        if is_repeated and self._info.is_evaluation:
            self.already_logged.append(found)
        elif self._info.rank == 0 or not on_every_rank:
            ranks = 1 if on_every_rank else self._info.world_size
            text = render_finding(vars(found) | {"ranks": [self._info.rank]}, ranks)
            logger.log(_LEVELS[found.severity], "Observatory: %s", text)
