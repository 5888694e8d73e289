"""watch() and unwatch(). Python looks `__call__` up on the class, so the hooks are there, and skip other pipelines."""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from observatory.core.keywords import SettingsKeywords, takes_settings
from observatory.core.patching import Call, Patches, Shared
from observatory.core.privacy import describe
from observatory.core.signals import reraise_if_signalled
from observatory.runtime import ambient, installed

try:
    from diffusers import DiffusionPipeline  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"observatory.watch() needs the extra `diffusers` of trainer-observatory: {describe(error)}"
    ) from None

from observatory.integrations.accelerate import offload_traffic
from observatory.integrations.diffusers import call_trace, components, group_offload
from observatory.integrations.diffusers.watcher import Watcher
from observatory.integrations.torch import moves

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = TypeVar("P")
_METHODS = {
    "__call__": "call",
    "to": "move",
    "save_pretrained": "on_host",
    "load_lora_weights": "on_host",  # these two would put the offload on again, as if the user had
    "load_textual_inversion": "on_host",
    "load_ip_adapter": "on_host",  # it moves its image encoder to the pipeline's device
    "remove_all_hooks": "on_host",  # without ours it would compute on the host
    "fuse_lora": "fuse",  # these two may go to the layers, past the model's own method
    "unfuse_lora": "fuse",
    "enable_model_cpu_offload": "users_offload",
    "enable_sequential_cpu_offload": "users_offload",
    "enable_group_offload": "users_offload",
    "device": "device",
    "_execution_device": "device",
}
_watchers: dict[int, tuple[Watcher, Callable[[], object]]] = {}
_shared: dict[tuple[type, str], Shared] = {}


@takes_settings
def watch(pipe: P, **settings: "Unpack[SettingsKeywords]") -> P:
    """Measures, corrects and protects a diffusers pipeline.

    Args:
        pipe: The pipeline. It is hooked in place.
        **settings: Any of `SettingsKeywords`. Each wins over its `OBSERVATORY_*` variable.

    Returns:
        The same pipeline.

    Raises:
        SettingsError: A setting has an unknown name or a value that cannot be used.
        TypeError: `pipe` is not a diffusers pipeline.

    Example:
        ```python
        pipe = observatory.watch(DiffusionPipeline.from_pretrained(name))
        image = pipe.to("cuda")("a lighthouse at night").images[0]
        ```
    """
    if not (callable(pipe) and hasattr(type(pipe), "components")):
        raise TypeError(
            f"watch() takes a diffusers pipeline, not {type(pipe).__name__}. For a Trainer, use ObservatoryCallback."
        )
    loaded = installed.settings(settings)
    if id(pipe) in _watchers:
        if not settings:
            return pipe
        unwatch(pipe)
    watcher = Watcher(pipe, loaded)
    end = weakref.finalize(pipe, _forget, id(pipe))
    end.atexit = False
    _watchers[id(pipe)] = watcher, end
    components.watched[id(pipe)] = weakref.ref(pipe), loaded
    for shared in (moves.HOOKS, offload_traffic.HOOKS, group_offload.HOOKS):
        _hold(shared, watcher.patches)
    for name, handler in _METHODS.items():
        if hasattr(type(pipe), name):
            _hold_on_class(type(pipe), name, functools.partial(_hook_method, name, handler), watcher.patches)
    watcher.follow_components()
    return pipe


def unwatch(pipe: P) -> P:
    """Removes the hooks of `watch()`, and ends the pipeline's run.

    Args:
        pipe: A pipeline. One that is not watched is left as it is.

    Returns:
        The same pipeline.

    Example:
        ```python
        pipe = observatory.unwatch(pipe)
        ```
    """
    if id(pipe) in _watchers:
        _watchers[id(pipe)][1]()
    return pipe


def _forget(key: int) -> None:
    del components.watched[key]
    _watchers.pop(key)[0].close()


def _hold(shared: Shared, patches: Patches) -> None:
    try:
        shared.hold(patches)
    except Exception as error:
        reraise_if_signalled(error)
        ambient.report_failure("Hooking diffusers", error)


def _hold_on_class(kind: type, name: str, apply: Callable[[type, Patches], None], patches: Patches) -> None:
    owner = next(base for base in kind.__mro__ if name in vars(base))
    _hold(_shared.setdefault((owner, name), Shared(functools.partial(apply, owner))), patches)


def _hook_method(name: str, handler: str, kind: type, patches: Patches) -> None:
    def around(call: Call, pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or id(pipe) not in _watchers:
            return call(pipe, *args, **kwargs)
        watcher = _watchers[id(pipe)][0]
        if watcher.is_busy and handler not in ("device", "users_offload"):
            return call(pipe, *args, **kwargs)
        if handler != "call":
            return getattr(watcher, handler)(call, pipe, *args, **kwargs)
        with Patches() as for_this_call:
            for scheduler in components.schedulers_of(pipe):
                _hold_on_class(type(scheduler), "step", call_trace.hook_scheduler, for_this_call)
                if "step" in getattr(scheduler, "__dict__", ()):  # as one that was compiled, which bypasses the class
                    for_this_call.hook(scheduler, "step", call_trace.around_step)
            return watcher.call(call, pipe, *args, **kwargs)

    patches.wrap_class(kind, name, around)
