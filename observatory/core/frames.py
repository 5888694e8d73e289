"""Reading the variables of a running function."""

import inspect
import sys
from types import FrameType
from typing import Any


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, reading f_locals leaves a snapshot on the frame, which would keep a deleted model alive."""
    snapshot = frame.f_locals
    copy = dict(snapshot)
    is_ours_alone = sys.getrefcount(snapshot) <= 3 and sys.gettrace() is None  # not also the function's locals()
    if type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and is_ours_alone:
        snapshot.clear()
    return copy
