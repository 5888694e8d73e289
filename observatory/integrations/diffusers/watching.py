"""watch() and unwatch()."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from observatory.core.keywords import SettingsKeywords, takes_settings
from observatory.core.privacy import describe
from observatory.runtime import installed

try:
    from diffusers import DiffusionPipeline  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"observatory.watch() needs the extra `diffusers` of trainer-observatory: {describe(error)}"
    ) from None

from observatory.integrations.accelerate import offload_traffic
from observatory.integrations.diffusers import components, group_offload
from observatory.integrations.diffusers.loop import PipelineLoop, hold, loops
from observatory.integrations.diffusers.parked import ParkedComponents
from observatory.integrations.diffusers.recovery import PipelineRecovery
from observatory.integrations.diffusers.timer import PipelineTimer
from observatory.integrations.torch import moves

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = TypeVar("P")
_PLUGINS = (ParkedComponents, group_offload.GroupOffloadRepair, PipelineRecovery, PipelineTimer)
_finalizers: dict[int, Callable[[], object]] = {}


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
    if id(pipe) in loops:
        if not settings:
            return pipe
        unwatch(pipe)
    loop = loops[id(pipe)] = PipelineLoop(pipe, loaded)
    end = _finalizers[id(pipe)] = weakref.finalize(pipe, _forget, id(pipe))
    end.atexit = False
    components.watched[id(pipe)] = loop.reference, loaded
    for shared in (moves.HOOKS, offload_traffic.HOOKS, group_offload.HOOKS):
        hold(shared, loop.patches)
    loop.engine.start(dict.fromkeys(_PLUGINS, loaded))
    loop.follow_components()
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
    if id(pipe) in loops:
        _finalizers[id(pipe)]()
    return pipe


def _forget(key: int) -> None:
    del components.watched[key], _finalizers[key]
    loops.pop(key).close()
