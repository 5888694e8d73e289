"""Sees each move of a module, with the user's line, and names a model that bounces between devices."""

import contextlib
import functools
import sys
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
from observatory.core.patching import Call, Patches, Shared
from observatory.core.text import duration, size
from observatory.probes import census, traffic
from observatory.runtime import ambient, installed

_PART = "Watching device moves"
_EVENTS_PER_LINE = 20  # later moves from that line are only summed
_BOUNCES = 6


@dataclass
class _Past:
    trips: Counter[tuple[str, str]] = field(default_factory=Counter)
    seconds: float = 0.0
    bytes: int = 0
    named: bool = False


class _Inside(threading.local):
    depth = 0


_inside = _Inside()
_lines: Counter[str] = Counter()
_past: weakref.WeakKeyDictionary[nn.Module, _Past] = weakref.WeakKeyDictionary()
parked_at: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()  # the line that moved it to meta
# peft makes an adapter on the host and moves it to its layer's device. On meta that would lose its first values.
first_values: weakref.WeakKeyDictionary[nn.Module, dict[str, torch.Tensor]] = weakref.WeakKeyDictionary()


def _hook_moves(patches: Patches) -> None:
    patches.wrap_class(nn.Module, "to", functools.partial(_move, None))
    for name in ("cpu", "cuda", "xpu", torch._C._get_privateuse1_backend_name()):
        if hasattr(nn.Module, name):
            patches.wrap_class(nn.Module, name, functools.partial(_move, name))
    patches.on_undo(_lines.clear)


HOOKS = Shared(_hook_moves)


def hook(torch_module: object, patches: Patches) -> None:
    HOOKS.hold(patches)


@contextlib.contextmanager
def unreported() -> Iterator[None]:
    """For moves that are part of something which is reported as a whole."""
    _inside.depth += 1
    try:
        yield
    finally:
        _inside.depth -= 1


def report(kind: str, what: str, source: str, target: str, moved: int | None, began: float, error: Any) -> None:
    ambient.tell(Move(kind, what, source, target, moved, began, time.time() - began, outcome_of(error), users_line()))


def _move(kind: str | None, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or _inside.depth or (target := _target(kind, args, kwargs)) is None:
        return call(module, *args, **kwargs)
    by_peft = str(sys._getframe(2).f_globals.get("__name__")).startswith("peft.")
    if by_peft and target.type == "meta":
        ambient.observing(_PART, _keep_first_values, module, args, kwargs)
    sources = ambient.observing(_PART, _before, module, target)
    began, failure = time.time(), None
    try:
        with unreported():
            return call(module, *args, **kwargs)
    except BaseException as error:
        failure = error
        raise
    finally:
        if sources:
            ambient.observing(_PART, _after, module, sources, target, began, failure)
        del failure


def _target(kind: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device | None:
    try:
        if kind is None:
            device: torch.device | None = torch._C._nn._parse_to(*args, **kwargs)[0]
            return device
        index = args[0] if args else kwargs.get("device")
        return torch.device(kind, index) if isinstance(index, int) else torch.device(index or kind)
    except (TypeError, RuntimeError):  # the call itself will say what is wrong
        return None


def _before(module: nn.Module, target: torch.device) -> Counter[str]:
    """The bytes that will move, by where they are."""
    sources: Counter[str] = Counter()
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.device.type != target.type or target.index not in (None, tensor.device.index or 0):
            sources[census.place_of(tensor.device)] += census.bytes_of([tensor])
    if sources and target.type == "meta":
        parked_at[module] = users_line()
    return sources


def _keep_first_values(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    dtype = torch._C._nn._parse_to(*args, **kwargs)[1]
    if values := {name: w.detach().to(dtype) for name, w in module.named_parameters() if not w.is_meta}:
        first_values[module] = values


def _after(module: nn.Module, sources: Counter[str], target: torch.device, began: float, error: Any) -> None:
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
    past = _past.setdefault(module, _Past())
    past.trips[source, target] += 1
    past.seconds, past.bytes = past.seconds + seconds, past.bytes + moved
    trips = past.trips[source, target] + past.trips[target, source]
    if trips >= _BOUNCES and past.trips[target, source] and not past.named:
        past.named = True
        message = (
            f"{type(module).__name__} has gone between {source} and {target} {trips} times, the last at {line}. "
            f"That moved {size(past.bytes)} in {duration(past.seconds)}."
        )
        evidence: dict[str, Any] = {"moves": trips, "bytes": past.bytes, "seconds": past.seconds, "line": line}
        ambient.tell(finding("device-bouncing", None, message, "Nothing was changed.", **evidence))
