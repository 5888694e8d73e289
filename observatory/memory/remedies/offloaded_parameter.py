"""A Parameter on the host that gives each operation a device copy of itself, wherever the weight is used."""

import contextlib
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import nn

from observatory.compat.torch import pytree, without_subclass_overrides
from observatory.core.patching import Call, Patches, Shared
from observatory.memory.remedies.uploads import Uploads
from observatory.memory.remedies.weight_copies import FollowCasts, LiveCopies, Uploaded

# These two kinds of call need no device copy.
_QUERIES = {"dim", "size", "numel", "stride", "element_size", "type"}
_QUERIES |= {"is_floating_point", "is_complex", "is_contiguous"}
_ON_THE_WEIGHT = {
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
_owners: dict[int, "Owner"] = {}  # of the weights that are intercepted


class Owner(Protocol):
    """What such a weight needs of its `Streamer`."""

    on_device: torch.Tensor  # an empty tensor, which answers questions about the device
    uploads: Uploads
    copies: LiveCopies

    def copy_of(self, weight: nn.Parameter) -> torch.Tensor: ...

    def write_back(self) -> None: ...


def intercept(weights: Iterable[nn.Parameter], owner: Owner) -> None:
    for weight in weights:
        weight.__class__, _owners[id(weight)] = _OffloadedParameter, owner


def stop_intercepting(weights: Iterable[nn.Parameter]) -> None:
    for weight in weights:
        weight.__class__ = nn.Parameter
        del _owners[id(weight)]


def _apply_to_copies(apply: Call, function: type, /, *args: Any, **kwargs: Any) -> Any:
    """An autograd Function bypasses `__torch_function__`, and its gradient for a host weight would be on the device."""
    if function is not Uploaded and torch.is_grad_enabled():
        args = tuple(
            _owners[id(x)].copy_of(x) if type(x) is _OffloadedParameter and x.requires_grad else x for x in args
        )
    return apply(function, *args, **kwargs)


def _hook_functions(patches: Patches) -> None:
    patches.wrap_class(torch.autograd.Function, "apply", _apply_to_copies)


FUNCTION_PATCH = Shared(_hook_functions)


class _OffloadedParameter(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        attribute = getattr(func.__self__, "__name__", "") if name == "__get__" else None
        owner = _owners.get(id(args[0])) if args else None
        with without_subclass_overrides():
            if owner and attribute in ("device", "is_cpu", "is_cuda"):
                return getattr(owner.on_device, attribute)
            writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
            if owner and (writes or name == "__set__" or attribute == "data"):
                owner.write_back()
                owner.uploads.cancel_prefetch()
            if owner and attribute == "data":
                owner.uploads.expose(args[0])
            is_query = name in _QUERIES and len(args) + len(kwargs) <= 1 + (name in ("size", "stride"))
            if is_query or name in _ON_THE_WEIGHT or (attribute is not None and attribute not in _COMPUTED_ATTRIBUTES):
                return func(*args, **kwargs)
            if owner and writes:
                on_host: Any = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
                result = func(*on_host[0], **on_host[1])
                owner.copies.refresh(args[0])
                return result
        return _with_copies(func, args, kwargs)


def _with_copies(func: Call, args: Any, kwargs: Any) -> Any:
    owners: set[Owner] = set()

    def copy_of(weight: nn.Parameter) -> torch.Tensor:
        owners.add(owner := _owners[id(weight)])
        return owner.copy_of(weight)

    with without_subclass_overrides():
        args, kwargs = pytree.tree_map_only(_OffloadedParameter, copy_of, (args, kwargs))
    with FollowCasts() if torch.is_grad_enabled() else contextlib.nullcontext():  # type: ignore[no-untyped-call]
        result = func(*args, **kwargs)
    del args, kwargs  # so that only a view in the result keeps a copy
    for owner in owners:
        owner.write_back()
    return result
