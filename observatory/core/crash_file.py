"""What `faulthandler` has written beside a rank's record at a crash in native code, or a signal that cannot wait."""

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
_ROOM = 1 << 16
# These are sent to end a process that is stuck. Their stacks come without the signal's name, so the offset tells it.
OFFSETS = {"SIGQUIT": _ROOM, "SIGALRM": 2 * _ROOM}


def crash_file(record: Path) -> Path:
    return record.with_suffix(".crash")


def crash_of(record: Path) -> str | None:
    """The signal's name, with the user's innermost line if the thread that crashed had one."""
    try:
        with open(crash_file(record), "rb") as file:
            written = file.read(3 * _ROOM)
    except OSError:
        return None
    if written.startswith(b"\0"):
        return next((name for name, offset in OFFSETS.items() if any(written[offset : offset + 1])), None)
    text = written.decode(errors="replace")
    if not (found := re.match(r"Fatal Python error: (.*)", text)) or found[1] not in _SIGNALS:
        return None
    return _SIGNALS[found[1]] + (f" at {own}" if (own := innermost_own(places_in(text))) else "")
