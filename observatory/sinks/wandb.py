"""Logs into the wandb run that Trainer's own callback, or the user, has opened. It never opens or finishes one."""

import sys
import threading
from collections import deque
from collections.abc import Sequence

from observatory.core.events import Event
from observatory.core.findings import Finding
from observatory.detectors.measurements import Measurements
from observatory.sinks.base import OnFailure, Sender

_SEND_EVERY = 2.0
_LEVELS = {"info": "INFO", "warning": "WARN", "error": "ERROR"}


class WandbSink:
    def __init__(self, on_failure: OnFailure, required: bool) -> None:
        self._on_failure, self._required = on_failure, required
        self._measurements = Measurements()
        self._lock = threading.Lock()
        self._values: dict[str, float] = {}
        self._changed = False
        self._alerts: deque[Finding] = deque(maxlen=1000)
        self._found_run = False
        self._sender = Sender(self._send, _SEND_EVERY, on_failure)

    def write(self, events: Sequence[Event]) -> None:
        self._alerts.extend(event for event in events if isinstance(event, Finding))
        with self._lock:
            for metric, labels, value, _ in self._measurements.points(events):
                key = "/".join(("observatory", metric.name.removeprefix("observatory_"), *labels))
                if metric.type != "histogram":
                    self._values[key] = value + (self._values.get(key, 0) if metric.type == "counter" else 0)
                self._changed = True

    def close(self) -> None:
        self._sender.close()
        if self._required and not self._found_run:
            self._on_failure('no wandb run was open; set report_to="wandb", or call wandb.init() first')

    def _send(self) -> None:
        run = getattr(sys.modules.get("wandb"), "run", None)  # a search opens a new run for each trial
        if run is None:
            return
        self._found_run = True
        with self._lock:
            row = dict(self._values) if self._changed else None
            self._changed = False
        if row:
            # A row of our own would advance wandb's step, and it drops the user's rows whose step is behind.
            run.log(row, commit=False)
        while self._alerts:
            found = self._alerts.popleft()
            text = f"{found.message}\n{found.action}\n{found.advice}"
            run.alert(f"Observatory: {found.code}", text[:4000], level=_LEVELS[found.severity], wait_duration=60)
