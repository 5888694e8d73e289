"""What the Python stack shows of a failed allocation: the modules that were running, and the tensors at hand."""

import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from observatory.compat.graph_nodes import MODULE_CALL_CODE, running_node

_MOST_ITEMS = 64  # of a container
_UNSHARED = 3  # references to a frame's snapshot of its locals: the frame's, ours and that of getrefcount


@dataclass
class Stack:
    modules: list[str] = field(default_factory=list)  # the outermost first
    tensors: list[torch.Tensor] = field(default_factory=list)
    inputs: dict[str, torch.Tensor] = field(default_factory=dict)  # of the outermost module, by keyword or position
    node: Any = None  # whose backward was running
    in_backward: bool = False


def read_stack(error: BaseException | None, names: Mapping[int, str], training_thread: int) -> Stack:
    """Within the failing operator the frames are still running. Afterwards the traceback has them."""
    stack = Stack(node=running_node())
    stack.in_backward = stack.node is not None
    for frame in _frames(error, training_thread):
        found = _locals_of(frame)
        if frame.f_code is MODULE_CALL_CODE and (name := _name_of(found, names)) is not None:
            if not stack.modules:
                given = {**dict(enumerate(found["args"])), **found["kwargs"]}
                stack.inputs = {str(key): value for key, value in given.items() if _is_tensor(value)}
            stack.modules.append(name)
        stack.in_backward |= frame.f_code is torch.autograd.backward.__code__
        for value in found.values():
            stack.tensors += _tensors_in(value)
            if issubclass(type(value), torch.autograd.function.BackwardCFunction) and stack.in_backward:
                stack.node = value
    return stack


def running_module(names: Mapping[int, str]) -> str | None:
    """The innermost of these modules that this thread is calling."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is MODULE_CALL_CODE and (name := _name_of(_locals_of(frame), names)) is not None:
            return name
    return None


def _name_of(variables: dict[str, Any], names: Mapping[int, str]) -> str | None:
    """A frame that was cleared has no variables."""
    return names.get(id(vars(variables["self"]))) if "self" in variables else None


def _frames(error: BaseException | None, training_thread: int) -> list[FrameType]:
    """The outermost first. A device's backward pass runs on a thread of its own, whose stack lacks the loss."""
    unwound = [frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)]
    callers = (sys._current_frames().get(training_thread), unwound[0] if unwound else sys._getframe())
    running = [frame for caller in callers if caller for frame, _ in reversed(list(traceback.walk_stack(caller)))]
    return [frame for frame in dict.fromkeys([*running, *unwound]) if frame.f_globals.get("__package__") != __package__]


def _locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, reading them leaves a snapshot on the frame, which would keep its tensors alive."""
    snapshot = frame.f_locals
    found = dict(snapshot)
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_function and isinstance(snapshot, dict) and sys.getrefcount(snapshot) <= _UNSHARED and not frame.f_trace:
        snapshot.clear()
    return found


def _is_tensor(value: object) -> bool:
    return issubclass(type(value), torch.Tensor)  # isinstance would wake a lazy proxy


def _tensors_in(value: Any, depth: int = 2) -> Iterator[torch.Tensor]:
    kind = type(value)
    if _is_tensor(value):
        yield value
    elif depth and (kind in (tuple, list) or issubclass(kind, dict)):
        items = value if kind in (tuple, list) else dict.values(value)
        for item in tuple(items) if len(items) <= _MOST_ITEMS else ():
            yield from _tensors_in(item, depth - 1)
