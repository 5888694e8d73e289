"""Device copies of offloaded weights. Autograd saves a recipe in place of each, and uploads again in backward."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from observatory.compat.torch import (
    CAST_OPERATOR,
    TorchDispatchMode,
    active_saved_tensors_hooks,
    shares_storage,
    version_of,
    without_subclass_overrides,
)

Upload = Callable[[nn.Parameter], torch.Tensor]
_RECIPE = "_observatory_recipe"  # on the storage, so that it lasts exactly as long as the bytes do


class _View(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class _Recipe(NamedTuple):
    weight: nn.Parameter
    version: int  # another means that the copy has been written to
    cast: tuple[_View, torch.dtype] | None = None


class _SavedWeight(NamedTuple):
    recipe: _Recipe
    view: _View


class Uploaded(torch.autograd.Function):
    """The gradient flows back to the host, and accumulates there as it would have on the device."""

    @staticmethod
    def forward(context: Any, weight: nn.Parameter, upload: Upload, download: Callable[..., Any]) -> torch.Tensor:
        context.download = download
        copy = upload(weight)
        setattr(copy.untyped_storage(), _RECIPE, _Recipe(weight, version_of(copy)))
        return copy

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return context.download(gradients[0]), None, None


class LiveCopies:
    """The device copies in use. What is written to one, also later through a view, is written back to the weight."""

    def __init__(self) -> None:
        self._live: dict[int, tuple[nn.Parameter, torch.Tensor, int]] = {}

    def track(self, weight: nn.Parameter, copy: torch.Tensor) -> torch.Tensor:
        """Returns the copy to use. While an earlier one is viewed it is that, so that views of a weight overlap."""
        if earlier := self._live.get(id(weight)):
            earlier[1].data.copy_(copy)
            return earlier[1].detach()
        self._live[id(weight)] = weight, copy.detach(), version_of(copy)  # views share the version
        return copy

    def refresh(self, weight: nn.Parameter) -> None:
        """Its views must show what has been written to the weight itself."""
        if live := self._live.get(id(weight)):
            live[1].data.copy_(weight.data)

    def write_back(self, keeps_viewed: bool = True) -> bool:
        """Whether any weight has changed."""
        live, self._live, has_changed = self._live, {}, False
        with without_subclass_overrides():
            for weight, copy, version in live.values():
                if version_of(copy) != version:
                    weight.data.copy_(copy)
                    has_changed = True
                if keeps_viewed and shares_storage(copy):
                    self._live[id(weight)] = weight, copy, version_of(copy)
        return has_changed


class FollowCasts(TorchDispatchMode):
    """Autocast makes its 16-bit copy below the Python level, and that copy is the one autograd would keep."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is CAST_OPERATOR and result.device == args[0].device:
            recipe = _recipe_of(args[0])
            if recipe and not recipe.cast and result.stride() == args[0].stride():
                setattr(result.untyped_storage(), _RECIPE, _Recipe(recipe.weight, 0, (_view_of(args[0]), result.dtype)))
        return result


class SavedWeights(torch.autograd.graph.saved_tensors_hooks):
    """Saves recipes for weights. Only the innermost pair of hooks runs, so other tensors go to the outer pair."""

    def __init__(self, upload: Upload) -> None:
        outer = active_saved_tensors_hooks()
        self._upload = upload
        self.is_needed = not (outer and isinstance(getattr(outer[0], "__self__", None), SavedWeights))
        hooks: tuple[Any, Any] = outer or (torch.Tensor.detach, lambda tensor: tensor)
        self._outer_pack, self._outer_unpack = hooks
        super().__init__(self._pack, self._unpack)

    def _pack(self, tensor: torch.Tensor) -> Any:
        recipe = _recipe_of(tensor)
        if (
            recipe
            and version_of(tensor) == recipe.version
            and tensor.dtype == (recipe.cast[1] if recipe.cast else recipe.weight.dtype)
        ):
            return _SavedWeight(recipe, _view_of(tensor))
        return self._outer_pack(tensor)

    def _unpack(self, packed: Any) -> Any:
        if not isinstance(packed, _SavedWeight):
            return self._outer_unpack(packed)
        copy = self._upload(packed.recipe.weight)
        if cast := packed.recipe.cast:
            copy = copy.as_strided(*cast[0]).to(cast[1])
        return copy.as_strided(*packed.view)


def _recipe_of(tensor: torch.Tensor) -> _Recipe | None:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return None
    return getattr(tensor.untyped_storage(), _RECIPE, None)


def _view_of(tensor: torch.Tensor) -> _View:
    return _View(tensor.shape, tensor.stride(), int(tensor.storage_offset()))
