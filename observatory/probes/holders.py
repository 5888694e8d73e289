"""Finds the variable through which the user's code still reaches an object."""

import inspect
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from observatory.core.frames import locals_of

_MOST_OBJECTS = 200_000
_MOST_ITEMS = 1000
_DEPTH = 8
_OPAQUE = (str, bytes, int, float, type, types.ModuleType, torch.Tensor)


def path_to(target: object) -> str | None:
    """Such as `results[0].model, a variable of main()`. Keys are shown only where they look like names."""
    queue = deque((value, name, scope, 0) for scope, variables in _scopes() for name, value in variables.items())
    seen: set[int] = set()
    while queue and len(seen) < _MOST_OBJECTS:
        value, path, scope, depth = queue.popleft()
        if value is target:
            return f"{path}, {scope}"
        if id(value) not in seen and depth < _DEPTH and not issubclass(type(value), _OPAQUE):
            seen.add(id(value))
            queue.extend((child, path + step, scope, depth + 1) for step, child in _children(value))
    return None


def _scopes() -> Iterator[tuple[str, dict[str, Any]]]:
    frame: types.FrameType | None = inspect.currentframe()
    modules: dict[str, dict[str, Any]] = {}
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("observatory."):
            modules[module] = frame.f_globals
            if frame.f_code.co_name != "<module>":
                yield f"a variable of {frame.f_code.co_name}()", locals_of(frame)
        frame = frame.f_back
    for module, variables in modules.items():
        yield f"a global of {module}", {name: value for name, value in variables.items() if not name.startswith("__")}
    yield "which keeps the last error", {"sys.last_traceback": getattr(sys, "last_traceback", None)}


def _children(value: Any) -> list[tuple[str, object]]:
    kind = type(value)
    if issubclass(kind, dict):
        items = list(dict.items(value))[:_MOST_ITEMS]
        return [(f"[{key!r}]" if _is_name(key) else "[...]", item) for key, item in items]
    if kind in (list, tuple, set, deque):
        return [(f"[{index}]", item) for index, item in enumerate(list(value)[:_MOST_ITEMS])]
    if kind is types.MethodType:
        return [(".__self__", value.__self__)]
    if kind is types.FunctionType:
        cells = [cell for cell in value.__closure__ or () if cell != types.CellType()]
        return [(" (its closure)", cell.cell_contents) for cell in cells]
    if kind is types.TracebackType:
        return [("", value.tb_next), *((f" (its {name})", v) for name, v in locals_of(value.tb_frame).items())]
    try:
        attributes = [(f".{name}", item) for name, item in object.__getattribute__(value, "__dict__").items()]
    except AttributeError:
        return []
    return attributes + ([(".__traceback__", value.__traceback__)] if issubclass(kind, BaseException) else [])


def _is_name(key: object) -> bool:
    return type(key) is int or (type(key) is str and key.isidentifier() and len(key) <= 32)
