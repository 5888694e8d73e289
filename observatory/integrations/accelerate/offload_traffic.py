"""Sums what accelerate's offload hooks move. They run for each layer of each forward pass, too often for events."""

from collections.abc import Callable
from importlib import import_module
from time import perf_counter
from typing import Any

import torch
from torch import nn

from observatory.core.patching import Call, Patches, Shared
from observatory.integrations.hooks import isolated_hooks
from observatory.loading import moves
from observatory.probes import census, traffic


def _hook_accelerate(patches: Patches) -> None:
    module, hooks = import_module("accelerate.hooks"), isolated_hooks("Summing transfers", patches)
    hooks.wrap_class(module.AlignDevicesHook, "pre_forward", _before_layer, takes=2)
    hooks.wrap_class(module.CpuOffload, "pre_forward", _before_model, takes=2)
    hooks.wrap_class(module.CpuOffload, "init_hook", _after_model, takes=2)


HOOKS = Shared(_hook_accelerate)


def hook(accelerate_hooks: object, patches: Patches) -> None:
    HOOKS.hold(patches)


def timed(via: str, direction: str, moved: int, move: Callable[[], Any]) -> Any:
    """Calls `move`, and adds its time and these bytes to the run's transfers."""
    start = perf_counter()
    with moves.unreported():
        result = move()
    traffic.note(via, direction, moved, perf_counter() - start)
    return result


def away_from_host(module: nn.Module) -> int:
    return census.bytes_of(t for t in (*module.parameters(), *module.buffers()) if not (t.is_cpu or t.is_meta))


def _before_layer(call: Call, hook: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Its copies are dropped afterwards, so nothing moves back."""
    if not hook.offload or torch.compiler.is_compiling():
        return call(hook, module, *args, **kwargs)
    weights = module.parameters(recurse=hook.place_submodules)
    return timed("layer", "onload", census.bytes_of(weights), lambda: call(hook, module, *args, **kwargs))


def _before_model(call: Call, hook: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    first = next(module.parameters(), None)
    if torch.compiler.is_compiling() or first is None or not first.is_cpu:
        with moves.unreported():
            return call(hook, module, *args, **kwargs)
    if previous := hook.prev_module_hook:
        previous.offload()  # as the call would, but timed by itself
    return timed("model", "onload", census.bytes_of(module.parameters()), lambda: call(hook, module, *args, **kwargs))


def _after_model(call: Call, hook: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return timed("model", "offload", away_from_host(module), lambda: call(hook, module, *args, **kwargs))
