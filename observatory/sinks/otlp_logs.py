"""Keeps what the OTLP exporter and its HTTP client log on our behalf out of the log.

They quote headers, addresses and the collector's answers, and would repeat that every few seconds.
"""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from http import HTTPStatus

from observatory.core.privacy import HIDDEN, describe, http_status

_LIBRARIES = ("opentelemetry", "urllib3", "requests", "grpc")
_PHRASES = {status.phrase: status for status in HTTPStatus}


class _Capture(logging.Filter, threading.local):
    """By thread, so that the user's own exporters log as ever."""

    warnings: list[logging.LogRecord] | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        if self.warnings is not None and record.levelno >= logging.WARNING:
            self.warnings.append(record)
        return self.warnings is None


_capture = _Capture()


def cover_loggers() -> None:
    """Those that exist by now. A logger's filter does not apply to its children."""
    for name, logger in logging.root.manager.loggerDict.copy().items():
        if isinstance(logger, logging.Logger) and name.partition(".")[0] in _LIBRARIES:
            logger.addFilter(_capture)


@contextmanager
def captured() -> Iterator[list[logging.LogRecord]]:
    """Yields the warnings that this thread would have logged."""
    warnings: list[logging.LogRecord] = []
    _capture.warnings = warnings
    try:
        yield warnings
    finally:
        _capture.warnings = None


def without_values(record: logging.LogRecord) -> str:
    """A message with no arguments may have been formatted already."""
    return re.sub(r"%[\d.]*[a-z]", HIDDEN, str(record.msg)) if record.args else f"{record.filename}:{record.lineno}"


def cause_in(records: list[logging.LogRecord]) -> str | None:
    """The last status or error that they name."""
    for record in reversed(records):
        for value in record.args if isinstance(record.args, tuple) else ():
            if isinstance(value, BaseException):
                return describe(value)
            if isinstance(value, int) and "code" in str(record.msg):
                return http_status(value)
            if isinstance(value, Enum):
                return f"gRPC status {value.name}"
            if isinstance(value, str) and value in _PHRASES:
                return http_status(_PHRASES[value])
    return None
