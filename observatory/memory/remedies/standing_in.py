"""A host weight that hands any operation a device copy in its place, wherever the weight is used."""

import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from observatory.core.patching import Call, Patches, Shared
from observatory.memory.remedies.weight_copies import FollowCasts, Uploaded

if TYPE_CHECKING:
    from observatory.memory.remedies.streaming import Streamer

_ASKS = {"dim", "size", "numel", "stride", "element_size", "is_floating_point", "is_complex", "is_contiguous", "type"}
_KEEPS = {
    "__set__",
    "__hash__",
    "__len__",
    "__repr__",
    "__deepcopy__",
    "requires_grad_",
    "register_hook",
    "untyped_storage",
    "data_ptr",
}
_COMPUTED_ATTRIBUTES = {"T", "mT", "H", "mH", "real", "imag"}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_owners: dict[int, "Streamer"] = {}  # of the weights that are standing in


def stand_in(weights: Iterable[nn.Parameter], owner: "Streamer") -> None:
    for weight in weights:
        weight.__class__, _owners[id(weight)] = _StandingIn, owner


def stand_down(weights: Iterable[nn.Parameter]) -> None:
    for weight in weights:
        weight.__class__ = nn.Parameter
        del _owners[id(weight)]


def _apply_to_copies(apply: Call, function: type, /, *args: Any, **kwargs: Any) -> Any:
    """An autograd Function asks no `__torch_function__`, and its gradient for a host weight would be on the device."""
    if function is not Uploaded and torch.is_grad_enabled():
        args = tuple(_owners[id(x)].copy_of(x) if type(x) is _StandingIn and x.requires_grad else x for x in args)
    return apply(function, *args, **kwargs)


def _hook_functions(patches: Patches) -> None:
    patches.wrap_class(torch.autograd.Function, "apply", _apply_to_copies)


IN_FUNCTIONS = Shared(_hook_functions)


class _StandingIn(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        attribute = getattr(func.__self__, "__name__", "") if name == "__get__" else None
        owner = _owners.get(id(args[0])) if args else None
        with torch._C.DisableTorchFunctionSubclass():
            if owner and attribute in ("device", "is_cpu", "is_cuda"):
                return getattr(owner.on_device, attribute)
            writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
            if owner and (writes or name == "__set__" or attribute == "data"):
                owner.write_back()
                owner.uploads.forget_ahead()
            if owner and attribute == "data":
                owner.uploads.expose(args[0])
            is_question = name in _ASKS and len(args) + len(kwargs) <= 1 + (name in ("size", "stride"))
            if is_question or name in _KEEPS or (attribute is not None and attribute not in _COMPUTED_ATTRIBUTES):
                return func(*args, **kwargs)
            if owner and writes:
                on_host: Any = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
                result = func(*on_host[0], **on_host[1])
                owner.lent.refresh(args[0])
                return result
        return _with_copies(func, args, kwargs)


def _with_copies(func: Call, args: Any, kwargs: Any) -> Any:
    owners: set[Streamer] = set()

    def copy_of(weight: nn.Parameter) -> torch.Tensor:
        owners.add(owner := _owners[id(weight)])
        return owner.copy_of(weight)

    with torch._C.DisableTorchFunctionSubclass():
        args, kwargs = pytree.tree_map_only(_StandingIn, copy_of, (args, kwargs))
    with FollowCasts() if torch.is_grad_enabled() else contextlib.nullcontext():  # type: ignore[no-untyped-call]
        result = func(*args, **kwargs)
    del args, kwargs  # so that only a view in the result keeps a copy
    for owner in owners:
        owner.write_back()
    return result
