"""Reaches the tensors that autograd has saved for the backward pass, after the fact."""

import functools
from collections.abc import Iterator
from typing import Any, cast

import torch

from observatory.compat.torch import active_saved_tensors_hooks, version_of

Node = Any
Slot = Any  # a torch._C._autograd.SavedTensor: it has `data` and `register_hooks`
_RAW = "_raw"
_CHECKPOINTING = "torch.utils.checkpoint"


def running_node() -> Node | None:
    """In a backward pass, the node that this thread is computing."""
    return torch._C._current_autograd_node()


def age_of(node: Node) -> int:
    """Nodes that the forward pass made earlier have a lower number."""
    return int(node._sequence_nr())


def is_held_elsewhere(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor views it."""
    return torch._C._storage_Use_Count(storage._cdata) > 1


def is_in_checkpoint() -> bool:
    """Whether this code runs, or runs again, within a checkpoint that is not reentrant."""
    hooks = active_saved_tensors_hooks()
    return hooks is not None and getattr(hooks[1], "__module__", None) == _CHECKPOINTING


def open_slots(node: Node) -> Iterator[Slot]:
    """Those that hold a tensor which no hook has packed, and whose version autograd would accept.

    For a node within `torch.utils.checkpoint`, they are the inputs of that checkpoint.
    """
    for name in _slot_names(cast(type, type(node))):
        try:
            found = getattr(node, name)
        except RuntimeError:  # its backward pass has run
            continue
        for slot in found if isinstance(found, tuple) else (found,):
            if slot is None:
                continue
            if hook := slot.unpack_hook:
                yield from _checkpoint_inputs(hook)
            elif slot.data is not None and (not version_of(slot.data) or _unpacks(node, name)):
                yield slot


@functools.lru_cache(1024)
def _slot_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith(f"{_RAW}_saved_"))


def _unpacks(node: Node, name: str) -> bool:
    """Reading it checks the version. A custom function's has no such name, and may let its tensors be read once."""
    try:
        getattr(node, name.removeprefix(_RAW))
    except (AttributeError, RuntimeError):
        return False
    return True


def _checkpoint_inputs(unpack_hook: Any) -> Iterator[Slot]:
    if getattr(unpack_hook, "__module__", None) != _CHECKPOINTING:
        return
    cells = dict(zip(unpack_hook.__code__.co_freevars, unpack_hook.__closure__ or (), strict=True))
    frame = cells["frame"].cell_contents if "frame" in cells else None
    if saver := getattr(getattr(frame, "input_saver", None), "grad_fn", None):  # an older torch
        yield from open_slots(saver)
    for slot in getattr(frame, "saved_args", ()):
        is_open = isinstance(slot, torch._C._autograd.SavedTensor) and not slot.unpack_hook  # type: ignore[attr-defined]
        if is_open and not version_of(slot.data):
            yield slot
