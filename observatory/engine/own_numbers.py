"""What the script has logged and timed since the last interval ended."""

import contextlib
import numbers
import threading
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from observatory.core.events import Segment
from observatory.core.findings import FirstTime, finding
from observatory.core.logbook import open_logbooks
from observatory.core.privacy import redacted
from observatory.core.text import name_of, printable
from observatory.probes.interval_stats import IntervalStats
from observatory.probes.scalars import local
from observatory.probes.streams import is_capturing
from observatory.runtime.run import Run

MOST_NAMES, MOST_SPAN_NAMES = 64, 32
_LONGEST_NAME, _MOST_SEGMENTS = 100, 32
_TITLE = "Recording your numbers and spans"


class OwnNumbers:
    """Any thread adds to it, and the training thread empties it."""

    def __init__(self, run: Run) -> None:
        self._run, self.thread = run, threading.current_thread()
        self._values: dict[str, float | torch.Tensor] = {}
        self._seconds: dict[str, float] = {}
        self._segments: deque[Segment] = deque(maxlen=_MOST_SEGMENTS)
        self._names: dict[object, str] = {}
        self._span_names: dict[object, str] = {}
        self._first_time, self._lock = FirstTime(), threading.RLock()  # a signal's handler may log too
        open_logbooks.append(self)
        run.on_end(self._close)

    @property
    def has_any(self) -> bool:
        return bool(self._values or self._seconds)

    def log(self, values: object, is_lenient: bool = False) -> None:
        """`is_lenient` for a framework's log, which may hold text and pictures too."""
        self._run.probe(_TITLE, self._log, values, is_lenient)

    def add_span(self, name: object, began: float, ended: float) -> None:
        self._run.probe(_TITLE, self._add_span, name, began, ended)

    def move_to(self, stats: IntervalStats) -> IntervalStats:
        if self._values or self._seconds:
            with self._lock:
                values, stats.spans, stats.span_segments = self._values, self._seconds, list(self._segments)
                self._values, self._seconds = {}, {}
                self._segments.clear()
            for name, value in values.items():
                stats.log(name, value)
        return stats

    def _log(self, values: object, is_lenient: bool) -> None:
        if not isinstance(values, Mapping):
            self._drop("mapping", f"observatory.log takes a dict of numbers, and was given a {name_of(type(values))}.")
            return
        for name, value in list(values.items()):
            if (number := self._number(value)) is None:
                if not (is_lenient or value is None):
                    self._drop("number", f"What was logged as {_shown(name)!r} is no single number that can be read.")
            elif (kept := self._name(name, self._names, MOST_NAMES, "numbers")) is not None:
                with self._lock:
                    self._values[kept] = number

    def _number(self, value: Any) -> float | torch.Tensor | None:
        """A tensor is copied, since the script may go on to change it in place."""
        with contextlib.suppress(RuntimeError, OverflowError, TypeError, ValueError):
            if isinstance(value, numbers.Real):
                return float(value)
            if isinstance(value, np.ndarray | np.bool_) and value.size == 1 and value.dtype.kind in "biuf":
                return float(value.item())
            if (tensor := local(value)) is not None and tensor.numel() == 1:
                if tensor.is_cpu:
                    return float(tensor.item())
                return None if tensor.is_meta or is_capturing(tensor.device) else tensor.detach().clone()
        return None

    def _add_span(self, name: object, began: float, ended: float) -> None:
        if (kept := self._name(name, self._span_names, MOST_SPAN_NAMES, "spans")) is not None:
            with self._lock:
                self._seconds[kept] = self._seconds.get(kept, 0.0) + ended - began
                self._segments.append(Segment(kept, began - self._run.timeline.origin, ended - began))

    def _name(self, name: object, known: dict[object, str], most: int, kind: str) -> str | None:
        name = name[: 4 * _LONGEST_NAME] if isinstance(name, str) else _shown(name)
        if name not in known:
            if len(known) >= most:
                self._drop(kind, f"A run keeps {most} names of {kind}, and {_shown(name)!r} is one more.")
                return None
            known[name] = _shown(name)
        return known[name]

    def _drop(self, cause: str, message: str) -> None:
        if self._first_time(cause):
            self._run.report(
                finding("log-dropped", self._run.step(), message, "It is left out, as are others like it.")
            )

    def _close(self) -> None:
        if self in open_logbooks:
            open_logbooks.remove(self)
        self._values = {}


def _shown(name: object) -> str:
    text = str(name) if isinstance(name, str | numbers.Real) else name_of(name)
    return printable(redacted(text[: 4 * _LONGEST_NAME]))[:_LONGEST_NAME]
