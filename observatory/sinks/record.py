"""The local record: append-only JSON Lines, one file a rank."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from observatory.core import record_format
from observatory.core.events import DeviceMemory, Event, Interval, RunInfo
from observatory.core.metrics import Point
from observatory.core.process import this_writer
from observatory.core.text import describe
from observatory.sinks.base import OnFailure

_MOST_UNWRITTEN = 8 << 20


class RecordSink:
    """Keeps what a full disk refused, up to a bound, and writes it when there is room again."""

    def __init__(self, folder: Path, info: RunInfo, heartbeat: float, on_failure: OnFailure) -> None:
        self._path = folder / record_format.file_name(info.rank)
        self._header = (record_format.encode_header(info, this_writer(heartbeat)) + "\n").encode()
        self._on_failure = on_failure
        self._unwritten = bytearray()
        self._written = 0
        self._memory: DeviceMemory | None = None
        self._flush()

    def write(self, events: Sequence[Event], points: Sequence[Point]) -> None:
        for event in events:
            if isinstance(event, Interval):
                if len(self._unwritten) > _MOST_UNWRITTEN:
                    continue
                if event.memory and event.memory == self._memory:
                    event = replace(event, memory=None)
                self._memory = event.memory or self._memory
            elif len(self._unwritten) > 2 * _MOST_UNWRITTEN:
                continue
            self._unwritten += (record_format.encode(event) + "\n").encode()
        self._flush()

    def close(self) -> None:
        self._flush()

    def _flush(self) -> None:
        # Opened anew each time: forked workers inherit no descriptor, and a deleted folder is noticed.
        try:
            if not self._path.exists():
                if self._written:
                    self._on_failure(f"{self._path} was deleted, and begins again")
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._written = 0
            with open(self._path, "ab", buffering=0) as file:
                while self._written < len(self._header):
                    self._written += os.write(file.fileno(), self._header[self._written :])
                while self._unwritten:
                    del self._unwritten[: os.write(file.fileno(), self._unwritten)]
        except OSError as error:
            self._on_failure(describe(error))
