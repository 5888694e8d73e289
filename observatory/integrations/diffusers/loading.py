"""What install() does to diffusers: it reports loads, and watches each pipeline as soon as that has components."""

import functools
import gc
import weakref
from importlib import import_module
from typing import Any

import torch

from observatory.compat.diffusers import ALLOCATOR_WARMUP
from observatory.core.isolation import user_call
from observatory.core.oom import is_host_oom
from observatory.core.patching import Call, Patches
from observatory.integrations.hooks import isolated_hooks
from observatory.loading import loads, warmup
from observatory.memory.retry import until_it_fits
from observatory.runtime import ambient, installed

_WATCHING = "Watching each pipeline"
_seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by id, since one may be unhashable


def hook_models(modeling_utils: Any, patches: Patches) -> None:
    hooks = isolated_hooks(loads.TITLE, patches)
    hooks.wrap_class(modeling_utils.ModelMixin, "from_pretrained", loads.around_load, takes=1)
    hook_warmup(modeling_utils, patches)


def hook_warmup(module: Any, patches: Patches) -> None:
    if hasattr(module, ALLOCATOR_WARMUP):
        isolated_hooks(warmup.TITLE, patches).wrap(module, ALLOCATOR_WARMUP, warmup.around_warmup, takes=2)


def hook_pipelines(pipeline_utils: Any, patches: Patches) -> None:
    kind = pipeline_utils.DiffusionPipeline
    isolated_hooks(loads.TITLE, patches).wrap_class(kind, "from_pretrained", _from_pretrained, takes=1)
    isolated_hooks(_WATCHING, patches).wrap_class(kind, "register_modules", _register_modules)
    patches.on_undo(_unwatch_all)


def _from_pretrained(call: Call, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """A device_map that names the device is a load and a move in one. Only the move can fall back to offload."""
    load = functools.partial(loads.around_load, call, kind, *args, **kwargs)
    device, has_failed = kwargs.get("device_map"), False

    def make_room(error: Exception) -> bool:
        nonlocal has_failed
        accelerator = torch.accelerator.current_accelerator()
        if has_failed or is_host_oom(error) or accelerator is None or device != accelerator.type:
            return False
        has_failed = True
        return all(map(installed.settings().allows, ("replay", "offload-weights")))

    def load_and_then_move() -> Any:
        gc.collect()  # what the first attempt has loaded
        return user_call(load(device_map=None).to, torch.device(str(device)))

    return until_it_fits(load, make_room, again=load_and_then_move)


def _register_modules(call: Call, pipe: Any, /, *args: Any, **modules: Any) -> Any:
    result = call(pipe, *args, **modules)
    if id(pipe) not in _seen and callable(pipe):
        _seen[id(pipe)] = pipe
        ambient.observing(_WATCHING, _watching().watch, pipe)  # even a bad setting must not stop the constructor
    return result


def _unwatch_all() -> None:
    while _seen:
        _watching().unwatch(_seen.popitem()[1])


def _watching() -> Any:
    """Imported late, since it imports the module that is being hooked."""
    return import_module("observatory.integrations.diffusers.watching")
