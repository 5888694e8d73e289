"""Runs the user's `detectors`, `sinks` and `on_finding`, each on its own thread, so that none can hold up the rest."""

import copy
import json
import os
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from observatory.core.errors import OwnError
from observatory.core.events import Event, Interval, RunEnd, RunInfo
from observatory.core.findings import CATALOG, SEVERITIES, Finding, Repeats, finding
from observatory.core.privacy import describe, redacted
from observatory.core.settings import Settings
from observatory.core.text import name_of
from observatory.runtime.inbox import QUEUE_LENGTH, Inbox

LONGEST_WAIT = 30.0  # seconds at the end of a run, for sinks and `on_finding` that are slow but make progress
_BLOCKED_AFTER = 2.5  # seconds in one call. From then on, the end of a run does not wait for it.
_DETECTOR_WAIT, _LAST_DETECTOR_WAIT = 0.1, 1.0
_MOST_CODES = 64  # each is a Prometheus series
_LONGEST_TEXT, _MOST_EVIDENCE, _DEEPEST_EVIDENCE = 4000, 100_000, 16  # a reader refuses a record with a huge line


class _Usage:
    """Shared by the runs that use one object, so that it is never called twice at once."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.call_started: float | None = None

    @property
    def is_blocked(self) -> bool:
        started = self.call_started
        return started is not None and time.monotonic() - started > _BLOCKED_AFTER


_usages: weakref.WeakValueDictionary[int, _Usage] = weakref.WeakValueDictionary()


class _Extension:
    """One object of the user's, with a bounded queue and a thread that can be abandoned."""

    def __init__(self, setting: str, target: Any, call: Callable[[Any], object], inbox: Inbox) -> None:
        self.target, self._setting, self._call, self._inbox = target, setting, call, inbox
        self._usage = _usages.setdefault(id(target), _Usage())
        self._queue: deque[Event] = deque()
        self._changed = threading.Condition()
        self._is_on, self.is_idle = True, True
        if self._usage.is_blocked:
            self.turn_off("a call from an earlier run has not returned")
        else:
            threading.Thread(target=self._work, name="observatory-extension", daemon=True).start()

    def put(self, events: Sequence[Event]) -> None:
        with self._changed:
            if len(self._queue) > QUEUE_LENGTH:
                self.turn_off(f"it is over {QUEUE_LENGTH:,} events behind")
            if self._is_on and events:
                self._queue += events
                self.is_idle = False
                self._changed.notify_all()

    def wait(self, deadline: float) -> None:
        with self._changed:
            while self._is_on and not self.is_idle and not self._usage.is_blocked and time.monotonic() < deadline:
                self._changed.wait(0.02)

    def flush(self, deadline: float) -> None:
        self.wait(deadline)
        if not self.is_idle:
            self.turn_off("it had not returned when the run ended")

    def turn_off(self, reason: str | None = None) -> None:
        with self._changed:
            if self._is_on and reason:
                name = f"{name_of(self.target)} in `{self._setting}`"
                message, action = f"{name} failed: {reason}.", "It is off for the rest of this run."
                self._inbox.findings.append(finding("extension-failed", None, message, action, extension=name))
            self._is_on = False
            self._queue.clear()
            self._changed.notify_all()

    def _work(self) -> None:
        try:
            while events := self._take():
                with self._usage.lock:
                    self._usage.call_started = time.monotonic()
                    try:
                        self._call(list(map(_copied, events)) if self._setting == "sinks" else _copied(events[0]))
                    finally:
                        self._usage.call_started = None
        except BaseException as error:  # sys.exit() too, which would end this thread without a word
            self.turn_off(describe(error))

    def _take(self) -> list[Event]:
        """All that waits for a sink, one event for the others, and nothing once it is off."""
        with self._changed:
            while self._is_on and not self._queue:
                self.is_idle = True
                self._changed.notify_all()
                self._changed.wait()
            count = len(self._queue) if self._setting == "sinks" else min(len(self._queue), 1)
            return [self._queue.popleft() for _ in range(count)]


class Extensions:
    """The user's objects for one run. Only its background thread calls these methods."""

    def __init__(self, info: RunInfo, settings: Settings, inbox: Inbox) -> None:
        self._found: deque[Finding] = deque()
        self._repeats: dict[str, Repeats] = defaultdict(Repeats)
        self._detectors = [_Extension("detectors", each, self._detecting(each), inbox) for each in settings.detectors]
        self._sinks = [_Extension("sinks", each, getattr(each, "write", each), inbox) for each in settings.sinks]
        self._listeners = [_Extension("on_finding", each, each, inbox) for each in settings.on_finding]
        for extension in self._detectors + self._sinks:
            extension.put([info])

    def detect(self, events: Sequence[Event]) -> list[Finding]:
        """Waits briefly, so that a finding goes out with its step. A late one is returned by a later call."""
        keeping_up = [detector for detector in self._detectors if detector.is_idle]
        for detector in self._detectors:
            detector.put(events)
        if events and isinstance(events[-1], RunEnd):
            deadline = time.monotonic() + _LAST_DETECTOR_WAIT
            for detector in self._detectors:
                detector.flush(deadline)
                detector.turn_off()
        deadline = time.monotonic() + _DETECTOR_WAIT
        for detector in keeping_up:
            detector.wait(deadline)
        return [self._found.popleft() for _ in range(len(self._found))]

    def write(self, events: Sequence[Event]) -> None:
        for sink in self._sinks:
            sink.put(events)
        for listener in self._listeners:
            listener.put([event for event in events if isinstance(event, Finding)])

    def catch_up(self, events: Sequence[Event], earlier: Settings | None) -> None:
        """For events from before the run. The objects in `earlier` have had them already."""
        served = (*earlier.detectors, *earlier.sinks, *earlier.on_finding) if earlier else ()
        findings = [event for event in events if isinstance(event, Finding)]
        for extension in self._detectors + self._sinks + self._listeners:
            if not any(extension.target is each for each in served):
                extension.put(findings if extension in self._listeners else events)

    def close(self, deliver_failures: Callable[[], object]) -> None:
        deadline, remaining = time.monotonic() + LONGEST_WAIT, self._sinks + self._listeners
        for _ in range(2 if remaining else 0):  # twice, since the others hear of one that fails now
            for extension in remaining:
                extension.flush(deadline)
            deliver_failures()
        for extension in remaining:
            extension.turn_off()

    def _detecting(self, detector: Any) -> Callable[[Event], None]:
        detect = getattr(detector, "detect", detector)

        def call(event: Event) -> None:
            result = detect(event)
            several = isinstance(result, Iterable) and not isinstance(result, str | dict)
            for each in result if several else [result]:
                if each is None or each is False:  # as from `condition and Finding(...)`
                    continue
                found = _checked(each, event)
                if found.code not in self._repeats and len(self._repeats) >= _MOST_CODES:
                    raise OwnError(f"a run takes at most {_MOST_CODES} codes; put what varies in the message")
                if self._repeats[found.code].speaks():
                    self._found.append(found)

        return call


def _checked(found: object, event: Event) -> Finding:
    """A detector's result, in a form that every sink can write and every reader can read."""
    if not isinstance(found, Finding):
        raise OwnError(f"it returned a {type(found).__name__}, not a Finding, a list of them or None")
    if not (isinstance(found.code, str) and 0 < len(found.code.strip()) <= 100 and found.code.isprintable()):
        raise OwnError("a finding's code must be a short name, such as 'loss-spike'")
    if found.code in CATALOG:
        raise OwnError(f"the code {found.code!r} is built in; choose one of your own")
    if (severity := str(found.severity).lower()) not in SEVERITIES:
        raise OwnError(f"a finding's severity must be one of {', '.join(SEVERITIES)}")
    step = getattr(event, "step", None) if found.step is None else int(found.step)
    if step is not None and not 0 <= step < 1 << 62:
        raise OwnError("a finding's step is out of range")
    texts = (found.message, found.action, found.advice)
    message, action, advice = (redacted(str(text or "")[:_LONGEST_TEXT]) for text in texts)
    encoded = json.dumps(dict(found.evidence or {}), default=_as_json)
    if len(encoded) > _MOST_EVIDENCE or _depth(evidence := json.loads(encoded)) > _DEEPEST_EVIDENCE:
        raise OwnError(f"a finding's evidence is over {_MOST_EVIDENCE:,} bytes or {_DEEPEST_EVIDENCE} levels of JSON")
    return Finding(found.code, severity, step, message, evidence, action, advice, bool(found.corrected))


def _depth(value: object) -> int:
    items = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(_depth, items), default=0) if isinstance(items, list) else 0


def _as_json(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)  # NumPy's and torch's numbers


def _copied(event: Event) -> Event:
    """What the user's code does to an event must not reach the record. A deep copy of each step would be slow."""
    if isinstance(event, Interval):
        containers = {name: getattr(event, name) for name in ("seconds", "values", "waited", "gc", "traffic")}
        return replace(event, **{name: copy.copy(value) for name, value in containers.items()})
    return copy.deepcopy(event)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_usages.clear)  # no call goes on there
