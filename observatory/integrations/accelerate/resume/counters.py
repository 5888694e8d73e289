"""A script's own counters. One that it has put back after `load_state` proves a resume, as against a warm start."""

import itertools
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import nn

from observatory.core.frames import locals_of, package_of

Counters = dict[str, int]

_BETWEEN = {"observatory", "torch", "accelerate", "tqdm", "rich", "contextlib", "functools", "threading", "runpy"}
# `load_state` restores the counters of their objects in a warm start too.
_LIBRARIES = {"observatory", "torch", "accelerate", "transformers", "diffusers", "peft", "datasets", "deepspeed"}
_MOST_FRAMES, _MOST_ENTRIES, _DEPTH = 5, 128, 2


def script_frames() -> list[FrameType]:
    """The innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if package_of(frame) not in _BETWEEN)
    return list(itertools.islice(frames, _MOST_FRAMES))


def counters_in(frames: Sequence[FrameType]) -> Counters:
    """The integers in their variables, and in the dicts and objects that those hold. No code of the script's is run."""
    found = dict(_integers("<module>", frames[0].f_globals, 1)) if frames else {}
    for frame in reversed(frames):
        found.update(_integers(frame.f_code.co_name, locals_of(frame), _DEPTH))
    return found


def integer_attributes(holders: Mapping[str, object]) -> Counters:
    return dict(itertools.chain(*(_integers(name, _attributes(holder), 0) for name, holder in holders.items())))


def risen(first: Counters, now: Counters) -> dict[str, tuple[int, int]]:
    """With the first value of each, and its latest."""
    return {name: (first[name], value) for name, value in now.items() if value > first.get(name, value)}


def any_put_back(saved: Mapping[str, Sequence[int]], now: Counters) -> bool:
    """A script may count a step or an epoch after it has saved."""
    return any(now.get(name) in (value, value + 1) for name, (_, value) in saved.items())


def _integers(path: str, variables: Mapping[Any, Any], depth: int) -> Iterator[tuple[str, int]]:
    for name, value in list(variables.items()):
        if type(name) is not str or not name.isidentifier() or name.startswith("__"):
            continue
        if type(value) is int:
            yield f"{path}.{name}", value
        elif depth and len(inner := _entries(value)) <= _MOST_ENTRIES:
            yield from _integers(f"{path}.{name}", inner, depth - 1)


def _entries(value: Any) -> Mapping[Any, Any]:
    kind = type(value)
    if kind is dict:
        return value  # type: ignore[no-any-return]
    is_libraries = str(kind.__module__).partition(".")[0] in _LIBRARIES
    return {} if is_libraries or issubclass(kind, type | ModuleType | FunctionType | nn.Module) else _attributes(value)


def _attributes(value: object) -> Mapping[str, Any]:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except Exception:  # a proxy may raise anything
        return {}
    return attributes if isinstance(attributes, dict) else {}
