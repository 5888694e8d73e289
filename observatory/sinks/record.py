"""The local record: append-only JSON Lines, one file a rank."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from observatory.core import record_format
from observatory.core.events import DeviceMemory, Event, Interval, RunEnd, RunInfo
from observatory.core.privacy import describe
from observatory.core.process import this_writer
from observatory.sinks.base import OnFailure

_MOST_UNWRITTEN = 8 << 20
_MEMORY_EVERY = 10


class RecordSink:
    """Keeps what a full disk refused, up to a bound, and writes it when there is room again."""

    def __init__(self, folder: Path, info: RunInfo, heartbeat: float, on_failure: OnFailure) -> None:
        self._path = folder / record_format.file_name(info.rank)
        self._header = (record_format.encode_header(info, this_writer(heartbeat)) + "\n").encode()
        self._on_failure = on_failure
        self._unwritten = bytearray()
        self._written = self._lines = 0  # of the header, in bytes; and after it
        self._is_mid_line = self._has_ended = False
        self._size, self._trusts_size = 0, True
        self._memory: DeviceMemory | None = None
        self._memory_step = 0
        self._made_parent = not os.path.exists(folder.parent)
        self._flush()

    def write(self, events: Sequence[Event]) -> None:
        if self._has_ended and self._written and not os.path.exists(self._path):  # the script is done with it
            return
        for event in events:
            self._has_ended |= isinstance(event, RunEnd)
            if isinstance(event, Interval):
                event = self._without_stale_memory(event)
            if len(self._unwritten) > _MOST_UNWRITTEN * (1 if isinstance(event, Interval) else 2):
                self._on_failure("too much is waiting for the disk", 1)
            else:
                self._unwritten += (record_format.encode(event) + "\n").encode()
        self._flush()

    @property
    def unsent(self) -> int:
        return self._unwritten.count(b"\n")

    def discard(self) -> None:
        """For a record whose events have gone into another run's."""
        with contextlib.suppress(OSError):
            self._path.unlink()
            self._path.parent.rmdir()
            if self._made_parent:
                self._path.parent.parent.rmdir()

    def _without_stale_memory(self, interval: Interval) -> Interval:
        """The ups and downs of varying batches are written every few steps, and any other change at once."""
        memory, last = interval.memory, self._memory
        if memory is None:
            return interval
        if last and interval.kind == "step":
            minor = memory._replace(allocated=last.allocated, capacity=last.capacity) == last
            if memory == last or (minor and 0 < interval.step - self._memory_step < _MEMORY_EVERY):
                return replace(interval, memory=None)
        self._memory, self._memory_step = memory, interval.step
        return interval

    def close(self) -> None:
        self._flush()

    def _flush(self) -> None:
        # Opened anew each time: forked workers inherit no descriptor, and a deleted folder is noticed.
        try:
            size = self._path.stat().st_size if self._path.exists() else 0
            if not size:
                self._begin_again()
            elif size < self._size and self._trusts_size:
                self._count_again()
            with open(self._path, "ab", buffering=0) as file:
                while self._written < len(self._header):
                    self._written += os.write(file.fileno(), self._header[self._written :])
                while self._unwritten:
                    end = os.write(file.fileno(), self._unwritten)
                    self._lines += self._unwritten.count(b"\n", 0, end)
                    self._is_mid_line = self._unwritten[end - 1 : end] != b"\n"
                    del self._unwritten[:end]
                self._size = file.tell()
        except OSError as error:
            self._on_failure(f"{describe(error)}, for {self._path}")

    def _count_again(self) -> None:
        """An earlier copy may have been put in its place. Or the size lags, as on some mounts of cloud storage."""
        with open(self._path, "rb") as file:
            lines, last = -1, b"\n"  # the header is not counted
            while chunk := file.read(1 << 20):
                lines, last = lines + chunk.count(b"\n"), chunk[-1:]
        self._trusts_size = lines < self._lines
        if self._trusts_size:
            self._on_failure(f"{self._path} was replaced by a shorter file", self._lines - lines)
            self._unwritten[:0] = b"" if last == b"\n" else b"\n"
            self._lines = lines

    def _begin_again(self) -> None:
        if self._written:
            self._on_failure(f"{self._path} was deleted or emptied, and begins again", self._lines + self._is_mid_line)
        if self._is_mid_line:
            del self._unwritten[: self._unwritten.find(b"\n") + 1]
        self._written, self._lines, self._is_mid_line = 0, 0, False
        self._path.parent.mkdir(parents=True, exist_ok=True)
