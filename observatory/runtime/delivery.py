"""Writes events to the sinks. One that fails is reported once, and does not affect the others."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from observatory.core.events import Event, Interval
from observatory.core.findings import Finding, finding
from observatory.core.privacy import describe
from observatory.core.settings import Settings
from observatory.detectors.sampling import TraceSampler
from observatory.detectors.totals import RankTotals
from observatory.runtime.destinations import destinations, wait_budgets
from observatory.runtime.inbox import Inbox
from observatory.runtime.speaker import claim
from observatory.sinks.base import Exporter
from observatory.sinks.configured import METRICS, SPANS, WEBHOOK, Opener, addresses, destination, exporters, webhook
from observatory.sinks.record import RecordSink

EXPORT_WAIT = 2.0
_LEAST_WAIT = 0.3
_SILENT_WAIT = 0.1
_RECORD = "the record"


class Delivery:
    def __init__(self, totals: RankTotals, settings: Settings, folder: Path, inbox: Inbox, uses_wandb: bool) -> None:
        info = totals.info
        self._inbox, self._addresses = inbox, addresses(settings)
        self._sampler = TraceSampler(settings.traces_per_second)
        self._steps_with_findings: set[int] = set()
        self._sinks: dict[str, Exporter] = {}
        self._given_up: set[str] = set()  # whose last data has been counted as lost
        self.wait_budget = wait_budgets[self._addresses]
        self._waits_its_turn = info.is_evaluation
        self._unopened: dict[str, Opener] = {_RECORD: partial(RecordSink, folder, info, settings.sample_interval)}
        self._unopened |= exporters(info, settings, uses_wandb)
        if settings.webhook_url:
            self._unopened |= webhook(settings.webhook_url, totals, partial(claim, info))
        self.traces = self._has_news = False
        self._is_step_traced = True
        self._open()

    def write(self, events: Sequence[Event]) -> None:
        self._has_news = True
        self._open()
        for name in self._unopened:
            self._failed(name, "it has not yet taken the data of earlier runs", len(events))
        if self.traces:
            self._inbox.probe("Sampling traces", self._choose_traces, events)
        for name, sink in list(self._sinks.items()):
            try:
                sink.write(events)
            except MemoryError:
                self._inbox.dropped += len(events)
            except Exception as error:
                self._failed(name, describe(error), len(events))
                self._close(name)

    def discard_record(self) -> None:
        if WEBHOOK in self._sinks:  # it was no run, so it has no end to announce
            self._close(WEBHOOK)
        if isinstance(record := self._sinks.pop(_RECORD, None), RecordSink):
            record.discard()

    def close_first(self, deadline: float) -> None:
        """Metric sinks stay writable, so that they can report how many events the others have lost."""
        self._unopened.clear()
        self._close_by(deadline, [name for name in self._exporters() if name != METRICS])
        self._inbox.dropped += getattr(self._sinks.get(_RECORD), "unsent", 0)
        self._has_news = False

    def close_last(self, deadline: float) -> None:
        """A second push gets only a short wait, and its failure is not reported."""
        soon = time.monotonic() + _LEAST_WAIT
        sends = [
            send for sink in self._sinks.values() if self._has_news and (send := getattr(sink, "send_again", None))
        ]
        pushes = [_in_background(send, lambda reason: None) for send in sends]
        self._close_by(deadline, [METRICS] if METRICS in self._sinks else [])
        for done in pushes:
            done.wait(max(soon - time.monotonic(), 0))

    def _open(self) -> None:
        for name in list(self._unopened):
            if self._waits_its_turn and destinations[name, self._addresses].is_behind:
                continue
            try:
                self._sinks[name] = self._unopened.pop(name)(partial(self._failed, name))
                self.traces |= name == SPANS
            except Exception as error:
                self._failed(name, describe(error))

    def _close_by(self, deadline: float, names: list[str]) -> None:
        """Repeated evaluations do not each wait for a destination that has just failed to answer."""
        start = time.monotonic()
        had_time = deadline > start
        for name, sink, closed in [(name, self._sinks[name], self._close(name)) for name in names]:
            known = destinations[name, self._addresses]
            known.note_close(closed)
            limit = start + _SILENT_WAIT if known.is_silent else max(deadline, start + _LEAST_WAIT)
            known.note_answer(has_answered := closed.wait(max(limit - time.monotonic(), 0)))
            if not has_answered:
                if had_time:
                    self._failed(name, "it had not taken the last data when the run ended", getattr(sink, "unsent", 0))
                self._given_up.add(name)
            elif hasattr(sink, "send_again"):
                self._sinks[name] = sink

    def _exporters(self) -> list[str]:
        return [name for name in self._sinks if name != _RECORD]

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
                self._is_step_traced = event.trace_id is not None
            elif isinstance(event, Interval) and event.spans and event.kind == "between" and self._is_step_traced:
                event.trace_id = 1  # its spans are sampled with the step that they follow, and get ids of their own

    def _failed(self, name: str, reason: str, dropped: int = 0) -> None:
        if name not in self._given_up:
            self._inbox.dropped += dropped
        target = destination(name)
        message = f"Could not write to {target}: {reason.rstrip('.')}."
        self._inbox.once(target, finding("export-failed", None, message, "Training goes on.", sink=target))

    def _close(self, name: str) -> threading.Event:
        return _in_background(self._sinks.pop(name).close, partial(self._failed, name))


def _in_background(work: Callable[[], object], on_failure: Callable[[str], None]) -> threading.Event:
    """On a thread that can be abandoned. The event is set when it has ended."""
    done = threading.Event()

    def run() -> None:
        try:
            work()
        except Exception as error:
            on_failure(describe(error))
        done.set()

    try:
        threading.Thread(target=run, name="observatory-close", daemon=True).start()
    except RuntimeError:  # no new threads while the interpreter shuts down; the caller's own wait is bounded
        run()
    return done
