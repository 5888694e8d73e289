"""What `faulthandler` has written beside a rank's record at a crash in native code."""

import re
from pathlib import Path

from observatory.core.own_code import innermost_own, places_in

_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
    "Illegal instruction": "SIGILL",
}


def crash_file(record: Path) -> Path:
    return record.with_suffix(".crash")


def crash_of(record: Path) -> str | None:
    """The signal's name, with the user's innermost line if the thread that crashed had one."""
    try:
        with open(crash_file(record), errors="replace") as file:
            text = file.read(1 << 16)
    except OSError:
        return None
    if not (found := re.match(r"Fatal Python error: (.*)", text)) or found[1] not in _SIGNALS:
        return None
    return _SIGNALS[found[1]] + (f" at {own}" if (own := innermost_own(places_in(text))) else "")
