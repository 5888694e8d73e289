"""The lines of one file of a record, read on from where the last reading stopped."""

import codecs
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from observatory.core.errors import RecordError

MAX_LINE_BYTES = 1 << 20
MAX_DEPTH = 32
_CHUNK = 1 << 16
_LINE_ENDS = (b"\n", b"\r")
_PIECES = re.compile(rb"\x00+|[^\x00\r\n]*[\r\n]|[^\x00\r\n]+")
_STRINGS = re.compile(rb'"(?:[^"\\]|\\.)*"?')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))

Line = dict[str, Any]


class Lines:
    def __init__(self, file: Path) -> None:
        self.file = file
        self.offset = 0

    def read(self) -> Iterator[Line | None]:
        """Yields None for a damaged line, or for a stretch of zero bytes that has lines after it.

        A killed writer leaves a torn last line, and a crashed node a tail of zeros. Those are passed over, and the next
        reading begins before them, since a network file system may yet fill them in.
        """
        with open(self.file, "rb") as stream:
            position = self.offset = max(self.offset, 3 * (stream.read(3) == codecs.BOM_UTF8))
            stream.seek(position)
            has_gap = False
            for raw in self._pieces(stream):
                position += len(raw)
                if not raw[0]:
                    has_gap = True
                    continue
                line = None if raw.isspace() else self._parse(raw)
                if line is None and not raw.endswith(_LINE_ENDS):
                    continue
                self.offset = position
                if has_gap or (line is None and not raw.isspace()):
                    has_gap = False
                    yield None
                if line is not None:
                    yield line

    def _pieces(self, stream: BinaryIO) -> Iterator[bytes]:
        """Lines with their ends, runs of zeros, and what stands before such a run or at the end."""
        rest = b""
        while chunk := stream.read(_CHUNK):
            text = rest + chunk
            pieces = _PIECES.findall(text) if b"\0" in chunk else text.splitlines(keepends=True)
            rest = b"" if text.endswith((*_LINE_ENDS, b"\0")) else pieces.pop()
            self._check_size(rest)
            yield from pieces
        if rest:
            yield rest

    def _parse(self, raw: bytes) -> Line | None:
        if len(raw) > 400 or not raw.startswith(b'{"step"'):
            self._check_size(raw)
            self._check_depth(raw)
        try:
            line = orjson.loads(raw)
        except ValueError:
            try:
                line = json.loads(raw)  # which also takes the lone surrogates that a file name can put into text
            except ValueError:
                return None
        return line if type(line) is dict else None

    def _check_size(self, raw: bytes) -> None:
        if len(raw) > MAX_LINE_BYTES:
            raise RecordError(f"{self.file} has a line of over {MAX_LINE_BYTES:,} bytes, so it is no record of ours.")

    def _check_depth(self, raw: bytes) -> None:
        if raw.count(b"[") + raw.count(b"{") > MAX_DEPTH:
            brackets = _STRINGS.sub(b"", raw).translate(None, _NOT_BRACKETS)
            if any(depth > MAX_DEPTH for depth in itertools.accumulate(1 if b in b"[{" else -1 for b in brackets)):
                raise RecordError(f"{self.file} has a line nested over {MAX_DEPTH} deep, so it is no record of ours.")
