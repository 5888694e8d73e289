"""One rank's file: its header, its events, and their totals."""

import time
from collections.abc import Iterator
from pathlib import Path

from observatory.core import record_format
from observatory.core.crash_file import crash_of
from observatory.core.errors import RecordError
from observatory.core.events import Event, RunInfo
from observatory.core.process import is_alive
from observatory.core.record_format import Writer
from observatory.detectors.history import MOST_BUCKETS
from observatory.detectors.totals import RankTotals
from observatory.report.lines import Line, Lines

_DAMAGE = (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError)
_STEP_BYTES = 150
_MOST_MERGED = 2000


class RankFile:
    def __init__(self, lines: Lines, info: RunInfo, writer: Writer, kept_through: int | None) -> None:
        self._lines, self.info, self.writer, self._kept_through = lines, info, writer, kept_through
        self.totals = RankTotals(info, kept_through)
        self.damaged = 0
        self._ended = False

    @classmethod
    def open(cls, file: Path, kept_through: int | None = None) -> "RankFile | None":
        """Reads the header only. None if there is none."""
        lines = Lines(file)
        header = next(lines.read(), None)
        if header is None or type(header.get("format")) is not int:
            return None
        if header["format"] > record_format.FORMAT:
            raise RecordError(
                f"{file} has format {header['format']}, and this release reads up to {record_format.FORMAT}. "
                "Upgrade trainer-observatory."
            )
        try:
            return cls(lines, *record_format.decode_header(header), kept_through)
        except _DAMAGE:
            return None

    def catch_up(self) -> RankTotals:
        # Asked before the lines are read: a writer that ends in between must not pass for killed.
        status, alive = self._lines.file.stat(), is_alive(self.writer)
        if alive is None:
            alive = time.time() - status.st_mtime < 3 * self.writer.heartbeat + 30
        for event in self.events(merged=min(status.st_size // (_STEP_BYTES * MOST_BUCKETS), _MOST_MERGED)):
            self.totals.add(event)
        if not self._ended:
            self.totals.status = "running" if alive else "killed"
            self.totals.crash = None if alive else crash_of(self._lines.file)
        return self.totals

    def events(self, merged: int = 1) -> Iterator[Event]:
        """Up to `merged` steps become one interval. The first stays alone, and so does one that was skipped."""
        steps: list[Line] = []
        limit = 1
        for line in self._lines.read():
            if line is None:
                self.damaged += 1
            elif "step" in line and "skipped" not in line:
                steps.append(line)
                if len(steps) >= limit or line["step"] == self._kept_through:
                    yield from self._merge(steps)
                    steps, limit = [], merged
            else:
                if "us" in line or "end" in line:
                    yield from self._merge(steps)
                    steps = []
                yield from self._decode(line)
        yield from self._merge(steps)

    def _merge(self, steps: list[Line]) -> list[Event]:
        try:
            if len(steps) > 1:
                return [record_format.merge_steps(steps)]
        except _DAMAGE:
            pass
        return [event for line in steps for event in self._decode(line)]

    def _decode(self, line: Line) -> list[Event]:
        try:
            event = record_format.decode(line)
        except _DAMAGE:
            self.damaged += 1
            return []
        self._ended |= "end" in line
        return [event] if event else []
