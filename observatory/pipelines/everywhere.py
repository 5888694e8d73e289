"""What install() does to diffusers: each pipeline is watched from the moment that it has components."""

import weakref
from typing import Any

from observatory.core.patching import Call, Patches
from observatory.placement import loading
from observatory.runtime import ambient

_seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by id, since one may be unhashable


def hook(module: Any, patches: Patches) -> None:
    loading.hook_loads(module.DiffusionPipeline, patches)
    patches.wrap_class(module.DiffusionPipeline, "register_modules", _register_modules)
    patches.on_undo(_unwatch_all)


def _register_modules(call: Call, pipe: Any, /, *args: Any, **modules: Any) -> Any:
    from observatory.pipelines.watching import watch  # not before now: it imports the module that is being hooked

    result = call(pipe, *args, **modules)
    if id(pipe) not in _seen and callable(pipe):
        _seen[id(pipe)] = pipe
        ambient.observing("Watching each pipeline", watch, pipe)
    return result


def _unwatch_all() -> None:
    while _seen:
        from observatory.pipelines.watching import unwatch

        unwatch(_seen.popitem()[1])
