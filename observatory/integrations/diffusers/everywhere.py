"""What install() does to diffusers: each pipeline is watched from the moment that it has components."""

import gc
import weakref
from typing import Any

import torch

from observatory.core.oom import is_host_oom, is_oom
from observatory.core.patching import Call, Patches
from observatory.loading import loading
from observatory.runtime import ambient, installed

_seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by id, since one may be unhashable


def hook(module: Any, patches: Patches) -> None:
    loading.hook_loads(module.DiffusionPipeline, patches)
    patches.wrap_class(module.DiffusionPipeline, "from_pretrained", _from_pretrained, takes=1)
    patches.wrap_class(module.DiffusionPipeline, "register_modules", _register_modules)
    patches.on_undo(_unwatch_all)


def _from_pretrained(call: Call, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """A device_map that names the device is a load and a move in one, and only the move can fall back."""
    try:
        return call(kind, *args, **kwargs)
    except Exception as error:
        device = torch.accelerator.current_accelerator()
        is_short = is_oom(error) and not is_host_oom(error)
        if not (is_short and device and kwargs.get("device_map") == device.type and _may_offload()):
            raise
    gc.collect()  # what was loaded so far
    return call(kind, *args, **kwargs | {"device_map": None}).to(device)


def _may_offload() -> bool:
    return all(map(installed.settings().allows, ("replay", "offload-weights")))


def _register_modules(call: Call, pipe: Any, /, *args: Any, **modules: Any) -> Any:
    from observatory.integrations.diffusers.watching import (
        watch,  # not before now: it imports the module that is being hooked
    )

    result = call(pipe, *args, **modules)
    if id(pipe) not in _seen and callable(pipe):
        _seen[id(pipe)] = pipe
        ambient.observing("Watching each pipeline", watch, pipe)
    return result


def _unwatch_all() -> None:
    while _seen:
        from observatory.integrations.diffusers.watching import unwatch

        unwatch(_seen.popitem()[1])
