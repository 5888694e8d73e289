"""A pipeline's components as they are now, and those that were parked on meta."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from observatory.compat.torch import buffer_table, version_of
from observatory.core.patching import temporarily
from observatory.core.settings import Settings
from observatory.probes import census
from observatory.runtime import ambient

watched: dict[int, tuple[weakref.ref[Any], Settings]] = {}  # by id, since a pipeline may be unhashable


def modules_of(pipe: Any) -> dict[str, nn.Module]:
    """Not by `pipe.components`, which reads signatures, and raises on a pipeline that is put together by hand."""
    return {name: value for name, value in vars(pipe).items() if isinstance(value, nn.Module)}


def settings_for(model: nn.Module) -> Settings:
    """Those of its pipeline. They hold between calls too, where a model is offloaded and saved."""
    for reference, settings in list(watched.values())[::-1]:
        if (pipe := reference()) is not None and model in modules_of(pipe).values():
            return settings
    return ambient.settings()


def schedulers_of(pipe: Any) -> list[Any]:
    return [value for name, value in vars(pipe).items() if "scheduler" in name and hasattr(type(value), "step")]


def first_weight(module: nn.Module) -> torch.Tensor | None:
    return next(module.parameters(), None)


def is_parked(module: nn.Module) -> bool:
    """Sequential offload keeps weights on meta too, but brings them back when they are needed."""
    weight = first_weight(module)
    return weight is not None and weight.is_meta and not census.is_offloaded(module)


def parked(pipe: Any) -> list[str]:
    return [name for name, module in modules_of(pipe).items() if is_parked(module)]


def working(pipe: Any) -> dict[str, nn.Module]:
    return {name: module for name, module in modules_of(pipe).items() if not is_parked(module)}


@contextlib.contextmanager
def without(pipe: Any, names: Iterable[str]) -> Iterator[None]:
    with temporarily(pipe, **dict.fromkeys(names)):
        yield


def has_gradients(pipe: Any) -> bool:
    """Whether a component is being trained."""
    return any(w is not None and w.grad is not None for w in map(first_weight, modules_of(pipe).values()))


def target_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, torch.dtype | None]:
    """The device and the dtype in the arguments of a pipeline's `to()`."""
    device = kwargs.get("device") or next((arg for arg in args if isinstance(arg, str | int | torch.device)), None)
    return device, kwargs.get("dtype") or next((arg for arg in args if isinstance(arg, torch.dtype)), None)


def place(module: nn.Module, device: torch.device | str) -> None:
    """In the mode it was made in. A copy from inference mode cannot train, nor have its data swapped outside it."""
    weight = first_weight(module)
    with torch.inference_mode(weight is not None and is_made_for_inference(weight)):
        module.to(device)
        for layer in module.modules():
            for name, buffer in buffer_table(layer).items():
                if buffer is not None and is_made_for_inference(buffer):  # as one that an offload hook has moved
                    buffer_table(layer)[name] = buffer.clone()


def is_made_for_inference(tensor: torch.Tensor) -> bool:
    """`is_inference` tells only of its present data."""
    try:
        version_of(tensor)
    except RuntimeError:
        return True
    return False


def tidy_forward(module: nn.Module) -> None:
    """Removing an offload hook leaves the bound method on the instance, which is a reference cycle."""
    if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
        del vars(module)["forward"]
