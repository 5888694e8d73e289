"""Which frame of a stack is the user's own code, as against an installed library's."""

import functools
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from observatory.core.frames import LIBRARIES, package_of

_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_WORKER_ERROR = re.compile(r"Caught \w+ in .*\nOriginal Traceback \(most recent call last\):\n((?:  .*\n)+)")
_FRAME = re.compile(r'^  File "(.+)", line (\d{1,9}),? in ([\w<>]+)$', re.MULTILINE)


class Place(NamedTuple):
    """Without its source line, which could hold a secret."""

    path: str
    line: int
    function: str
    package: str = ""

    @classmethod
    def of(cls, frame: FrameType, line: int | None) -> "Place":
        return cls(frame.f_code.co_filename, line or 0, frame.f_code.co_name, package_of(frame))

    @property
    def is_own(self) -> bool:
        if self.package in LIBRARIES:
            return False
        if self.path.startswith("<"):  # generated code, or a script that has no file
            return self.package == "__main__"
        return not _is_installed(self.path)

    def __str__(self) -> str:
        return f"{Path(self.path).name}:{self.line} in {self.function}"


def innermost_own(places: Iterable[Place]) -> Place | None:
    """`places` begin with the innermost."""
    return next((place for place in places if place.is_own), None)


def cause_of_death(error: BaseException) -> str:
    """Its type, and the user's innermost line. If that only called the loop, also where the error was raised."""
    name = type(error).__name__
    if (trace := error.__traceback__) is None:
        return f"{name} at an unknown line"
    within = _in_a_worker(error) + _places(error)
    if own := innermost_own(within + _places(error.__cause__)):
        return f"{name} at {own}"
    # With no line of the user's in it, a front end's says more than torch's.
    inner = next((place for place in within if _is_third_party(place)), within[0])
    callers = (Place.of(*entry) for entry in traceback.walk_stack(trace.tb_frame))
    return f"{name} at {inner}" + (f", called from {own}" if (own := innermost_own(callers)) else "")


def _places(error: BaseException | None) -> list[Place]:
    return [Place.of(*entry) for entry in traceback.walk_tb(error.__traceback__ if error else None)][::-1]


def _in_a_worker(error: BaseException) -> list[Place]:
    """torch raises a DataLoader worker's error anew, with the traceback as its text."""
    text = error.args[0] if error.args and isinstance(error.args[0], str) else ""
    places = places_in(found[1]) if (found := _WORKER_ERROR.match(text)) else []
    return [place for place in reversed(places) if os.path.isfile(place.path)]


def places_in(traceback_text: str) -> list[Place]:
    """Without our own."""
    places = (Place(path, int(line), function) for path, line, function in _FRAME.findall(traceback_text))
    return [place for place in places if not place.path.startswith(str(Path(__file__).parents[1]) + os.sep)]


def _is_third_party(place: Place) -> bool:
    return bool(place.package and place.package not in LIBRARIES and _INSTALLED.search(place.path))


@functools.lru_cache(1024)
def _is_installed(path: str) -> bool:
    return bool(_INSTALLED.search(path)) or path.startswith(sysconfig.get_path("stdlib") + os.sep)
