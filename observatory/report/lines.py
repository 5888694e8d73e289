"""The lines of one file of a record, read on from where the last reading stopped."""

import codecs
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from observatory.core.errors import RecordError

MAX_LINE_BYTES = 1 << 20
MAX_DEPTH = 32
_CHUNK = 1 << 16
_STRINGS = re.compile(rb'"(?:[^"\\]|\\.)*"?')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))

Line = dict[str, Any]


class Lines:
    def __init__(self, file: Path) -> None:
        self.file = file
        self.offset = 0

    def read(self) -> Iterator[Line | None]:
        """Yields None for a damaged line. A torn last line is what a killed writer leaves, and is passed over."""
        with open(self.file, "rb") as stream:
            start = stream.read(3)
            if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise RecordError(f"{self.file} was converted to UTF-16. Save it as UTF-8, or copy it again unchanged.")
            self.offset = max(self.offset, 3 * (start == codecs.BOM_UTF8))
            stream.seek(self.offset)
            rest = b""
            while chunk := stream.read(_CHUNK):
                whole = (rest + chunk).splitlines(keepends=True)
                rest = b"" if whole[-1].endswith((b"\n", b"\r")) else whole.pop()
                self._check_size(rest)
                for raw in whole:
                    self.offset += len(raw)
                    if not raw.isspace():
                        yield self._parse(raw)
            if rest and (last := self._parse(rest)):
                self.offset += len(rest)
                yield last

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
