"""The models that a script trains, which it never hands to us."""

import functools
import gc
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import cast

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from observatory.compat.loops import hold_weakly
from observatory.compat.torch import uncompiled
from observatory.core.patching import Patches, without_hooks
from observatory.distributed import ddp
from observatory.distributed.strategy import DDP, FSDP, XLA, DataParallel, ForeignDeepSpeed, Strategy
from observatory.probes.shards import is_dtensor


def find_models(weights: Collection[nn.Parameter]) -> list[nn.Module]:
    """The outermost modules that hold any of these weights. It takes one walk over the heap."""
    wanted = set(weights)
    kinds = set(_subclasses(nn.Module))
    modules = [each for each in gc.get_objects() if type(each) in kinds and _is_a_scripts(each)]
    inner = {id(child) for module in modules for child in module.children()}
    roots = (module for module in modules if id(module) not in inner)
    return [root for root in roots if not wanted.isdisjoint(root.parameters())]


class Models:
    """Keeps nothing alive that the script has dropped: `on_dropped` is told, and must let go of this.

    Until then each model has a stand-in that shares its attributes, so that the last checks still see the weights.
    """

    def __init__(self, roots: Sequence[nn.Module], on_dropped: Callable[[], object], patches: Patches) -> None:
        self._roots = [weakref.ref(root) for root in roots]
        inner = list(map(_unwrapped, roots))
        self._inner = list(map(_stand_in, inner))
        self._outer = list(self._inner)
        for index, (root, model) in enumerate(zip(roots, inner, strict=True)):
            when_dropped(model, on_dropped, patches)
            if root is not model:
                self._outer[index] = _stand_in(root)
                when_dropped(root, functools.partial(self._drop_wrapper, index), patches)
        self.model = self._inner[0] if len(roots) == 1 else _Container(self._inner)

    def _drop_wrapper(self, index: int) -> None:
        """The script goes on with the model inside it, as after `model = model.module`."""
        object.__setattr__(self._outer[index], "__dict__", {})  # a strategy still holds it
        self._outer[index] = self._inner[index]

    @property
    def wrapped(self) -> nn.Module:
        return self._outer[0] if len(self._outer) == 1 else self.model

    @property
    def roots(self) -> list[nn.Module]:
        """As the script calls them."""
        return [root for reference in self._roots if (root := reference()) is not None]

    @property
    def are_training(self) -> bool:
        return all(model.training for model in self._inner)

    @property
    def are_kept_alive(self) -> bool:
        """By their stand-ins. A `forward` on the instance, as with accelerate's mixed precision, holds the model."""
        return any("forward" in without_hooks(vars(model)) for model in self._inner)

    def strategy(self, rank: int, world_size: int) -> Strategy:
        wrappers, weights = list(map(uncompiled, self._outer)), list(self.model.parameters())
        if any(map(_is_deepspeed, wrappers)):
            return ForeignDeepSpeed(rank, world_size)
        if any(map(is_dtensor, weights)) or any(map(_is_fsdp, self.model.modules())):
            return FSDP(rank, world_size)
        if weights and weights[0].device.type == "xla":
            return XLA(rank, world_size)
        for each in wrappers:
            if wrapper := ddp.find_wrapper(each) or next(filter(None, map(ddp.find_wrapper, each.children())), None):
                return DDP(rank, world_size, wrapper)
            if isinstance(each, nn.DataParallel) and len(each.device_ids) > 1:
                return DataParallel(len(each.device_ids))
        return Strategy(rank, world_size)


class _Container(nn.Module):
    """Several models as one, each under the name of its class."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        counts, named = Counter[str](), {}
        for model in models:
            counts[name := type(model).__name__] += 1
            named[name if counts[name] == 1 else f"{name}_{counts[name]}"] = model
        hold_weakly(self, named)


def when_dropped(owner: object, action: Callable[[], object], patches: Patches) -> None:
    finalizer = weakref.finalize(owner, action)
    finalizer.atexit = False
    patches.on_undo(finalizer.detach)


def _stand_in(model: nn.Module) -> nn.Module:
    if hasattr(type(model), "__del__"):  # which would clean up after the model too
        return model
    copy = object.__new__(type(model))
    object.__setattr__(copy, "__dict__", vars(model))
    return copy


def _unwrapped(model: nn.Module) -> nn.Module:
    model = cast(nn.Module, uncompiled(model))
    if isinstance(model, DistributedDataParallel | nn.DataParallel) or _is_deepspeed(model):
        return _unwrapped(model.get_submodule("module"))
    return model


def _is_a_scripts(module: nn.Module) -> bool:
    return "training" in vars(module) and type(module) is not _Container  # one whose __init__ failed has no tables


def _is_deepspeed(model: nn.Module) -> bool:
    return type(model).__module__.startswith("deepspeed.runtime")


def _is_fsdp(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.distributed.fsdp")


def _subclasses(kind: type[object]) -> Iterator[type]:
    yield kind
    for child in kind.__subclasses__():
        yield from _subclasses(child)
