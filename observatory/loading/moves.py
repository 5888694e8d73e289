"""Reports each move of a module, with the user's line, and names a model that bounces between devices."""

import contextlib
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from observatory.core.events import Move
from observatory.core.findings import finding
from observatory.core.frames import users_line
from observatory.core.oom import outcome_of
from observatory.core.text import duration, size
from observatory.probes import census, traffic
from observatory.runtime import ambient, installed

_EVENTS_PER_LINE = 20  # later moves from that line are only summed
_BOUNCES = 6


@dataclass
class _History:
    trips: Counter[tuple[str, str]] = field(default_factory=Counter)
    seconds: float = 0.0
    bytes: int = 0
    was_reported: bool = False


class _Inside(threading.local):
    depth = 0


_inside = _Inside()
_lines: Counter[str] = Counter()
_histories: weakref.WeakKeyDictionary[nn.Module, _History] = weakref.WeakKeyDictionary()
parked_at: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()  # the line that moved it to meta


@contextlib.contextmanager
def unreported() -> Iterator[None]:
    """For moves that are part of something which is reported as a whole."""
    _inside.depth += 1
    try:
        yield
    finally:
        _inside.depth -= 1


def is_unreported() -> bool:
    return _inside.depth > 0


def forget_lines() -> None:
    _lines.clear()


def report(kind: str, what: str, source: str, target: str, moved: int | None, began: float, error: Any) -> None:
    ambient.tell(Move(kind, what, source, target, moved, began, time.time() - began, outcome_of(error), users_line()))


@contextlib.contextmanager
def reported(module: nn.Module, target: torch.device) -> Iterator[None]:
    """Spans one move of a module. The moves of its submodules are not reported again."""
    sources, failure, began = _sources(module, target), None, time.time()
    if sources and target.type == "meta":
        parked_at[module] = users_line()
    try:
        with unreported():
            yield
    except BaseException as error:
        failure = error
        raise
    finally:
        if sources:
            _report_move(module, sources, target, began, failure)
        del failure


def _sources(module: nn.Module, target: torch.device) -> Counter[str]:
    """The bytes that will move, by where they are."""
    sources: Counter[str] = Counter()
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.device.type != target.type or target.index not in (None, tensor.device.index or 0):
            sources[census.place_of(tensor.device)] += census.bytes_of([tensor])
    return sources


def _report_move(module: nn.Module, sources: Counter[str], target: torch.device, began: float, error: Any) -> None:
    if installed.keywords is None and ambient.current() is None:
        return
    line, moved, seconds = users_line(), sources.total(), time.time() - began
    arrived = next((weight.device for weight in module.parameters() if weight.device.type == target.type), target)
    source, place = ", ".join(sources), census.place_of(arrived)
    _lines[line] += 1
    if error or _lines[line] <= _EVENTS_PER_LINE:
        report("move", type(module).__name__, source, place, moved, began, error)
    elif "meta" not in (source, place):
        traffic.note("move", "offload" if place == "host" else "onload", moved, seconds)
    if error is None:
        _note_trip(module, source, place, moved, seconds, line)


def _note_trip(module: nn.Module, source: str, target: str, moved: int, seconds: float, line: str) -> None:
    history = _histories.setdefault(module, _History())
    history.trips[source, target] += 1
    history.seconds, history.bytes = history.seconds + seconds, history.bytes + moved
    trips = history.trips[source, target] + history.trips[target, source]
    if trips >= _BOUNCES and history.trips[target, source] and not history.was_reported:
        history.was_reported = True
        message = (
            f"{type(module).__name__} has gone between {source} and {target} {trips} times, the last at {line}. "
            f"That moved {size(history.bytes)} in {duration(history.seconds)}."
        )
        evidence: dict[str, Any] = {"moves": trips, "bytes": history.bytes, "seconds": history.seconds, "line": line}
        ambient.tell(finding("device-bouncing", None, message, "Nothing was changed.", **evidence))
