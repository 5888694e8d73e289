"""Reading the stack: the variables of a running function, and lines to name."""

import inspect
import sys
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

LIBRARIES = {"observatory", "torch", "transformers", "accelerate", "diffusers", "peft", "trl", "sentence_transformers"}
_PLUMBING = {"contextlib", "functools", "threading", "runpy"}


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, reading f_locals leaves a snapshot on the frame, which would keep a deleted model alive."""
    snapshot = frame.f_locals
    copy = dict(snapshot)
    is_ours_alone = sys.getrefcount(snapshot) <= 3 and sys.gettrace() is None  # not also the function's locals()
    if type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and is_ours_alone:
        snapshot.clear()
    return copy


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def users_line() -> str:
    """The innermost line of the stack outside the libraries that we hook."""
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        package = package_of(frame)
        if package not in LIBRARIES and package not in _PLUMBING:
            return _place(frame, line)
    return "an unknown line"


def trail(error: BaseException) -> list[str]:
    """The places of its traceback, the innermost last."""
    return [_place(frame, line) for frame, line in traceback.walk_tb(error.__traceback__)]


def origin(error: BaseException) -> str:
    return (trail(error) or ["an unknown line"])[-1]


def stack(frame: FrameType, most: int = 30) -> list[str]:
    """The innermost first, without our own hooks. Places only: source lines and variables could hold secrets."""
    frames = traceback.walk_stack(frame)
    theirs = [(f, line) for f, line in frames if not str(f.f_globals.get("__name__")).startswith("observatory.")]
    return [f"{_place(frame, line)} in {frame.f_code.co_name}" for frame, line in theirs[:most]]


def _place(frame: FrameType, line: int) -> str:
    return f"{Path(frame.f_code.co_filename).name}:{line}"
