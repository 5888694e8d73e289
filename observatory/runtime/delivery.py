"""Hands events to the sinks. One that fails is named once, and costs the others nothing."""

import threading
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from observatory.core.events import Event, Interval, RunInfo
from observatory.core.findings import Finding, finding
from observatory.core.settings import Settings
from observatory.core.text import describe
from observatory.diagnosis.measurements import Measurements
from observatory.diagnosis.sampling import TraceSampler
from observatory.runtime.inbox import Inbox
from observatory.sinks.base import Sink
from observatory.sinks.configured import SPANS, destination, exporters, is_detailed
from observatory.sinks.record import RecordSink

EXPORT_WAIT = 2.0
_RECORD = "the record"


class Delivery:
    def __init__(self, info: RunInfo, settings: Settings, folder: Path, inbox: Inbox, uses_wandb: bool) -> None:
        self._inbox = inbox
        self._measurements = Measurements(core_only=not is_detailed(info, settings))
        self._sampler = TraceSampler(settings.traces_per_second)
        self._steps_with_findings: set[int] = set()
        self._sinks: dict[str, Sink] = {}
        wanted = {_RECORD: partial(RecordSink, folder, info, settings.sample_interval)}
        for name, open_sink in (wanted | exporters(info, settings, uses_wandb)).items():
            try:
                self._sinks[name] = open_sink(partial(self._failed, name))
            except Exception as error:
                self._failed(name, describe(error))
        self.traces = SPANS in self._sinks

    def write(self, events: Sequence[Event]) -> None:
        if self.traces:
            self._inbox.probe("Sampling traces", self._choose_traces, events)
        exported = len(self._sinks) > (_RECORD in self._sinks)
        points = self._inbox.probe("Metrics", self._measurements.points, events) if exported else None
        for name, sink in list(self._sinks.items()):
            try:
                sink.write(events, points or [])
            except MemoryError:
                self._inbox.dropped += len(events)
            except Exception as error:
                self._failed(name, describe(error), len(events))
                self._close(name)

    def discard_record(self) -> None:
        if isinstance(record := self._sinks.pop(_RECORD, None), RecordSink):
            record.discard()

    def close_exporters(self, deadline: float) -> None:
        closing = {name: self._close(name) for name in list(self._sinks) if name != _RECORD}
        for name, closed in closing.items():
            if not closed.wait(max(deadline - time.monotonic(), 0.2 / len(closing))):
                self._failed(name, f"it had not taken the last data {EXPORT_WAIT:g} s after the run's end")

    def _choose_traces(self, events: Sequence[Event]) -> None:
        """Here and not in the sink, so that a metric's exemplar can name the trace."""
        noted = self._steps_with_findings
        noted.update(event.step or 0 for event in events if isinstance(event, Finding))
        for event in events:
            if isinstance(event, Interval) and event.kind == "step":
                due = {step for step in noted if step <= event.step} if noted else None
                event.trace_id = self._sampler.trace_id(event, bool(due))
                if due:
                    noted -= due

    def _failed(self, name: str, reason: str, dropped: int = 0) -> None:
        self._inbox.dropped += dropped
        target = destination(name)
        message = f"Could not write to {target}: {reason.rstrip('.')}."
        self._inbox.once(target, finding("export-failed", None, message, "Training goes on.", sink=target))

    def _close(self, name: str) -> threading.Event:
        sink, closed = self._sinks.pop(name), threading.Event()

        def close() -> None:
            try:
                sink.close()
            except Exception as error:
                self._failed(name, describe(error))
            closed.set()

        try:
            threading.Thread(target=close, name="observatory-close", daemon=True).start()
        except RuntimeError:  # no new threads while the interpreter shuts down; the caller's own wait is bounded
            close()
        return closed
