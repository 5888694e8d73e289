"""Sees each from_pretrained and each dispatch."""

import functools
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

from torch import nn

from observatory.core.patching import Call, Patches
from observatory.core.privacy import redacted
from observatory.loading import moves, warmup
from observatory.probes import census
from observatory.runtime import ambient

_PART = "Watching loads"


class _Loading(threading.local):
    depth = 0


_loading = _Loading()


def hook_transformers(module: Any, patches: Patches) -> None:
    hook_loads(module.PreTrainedModel, patches)
    if hasattr(module, "caching_allocator_warmup"):  # from 4.50
        patches.wrap(module, "caching_allocator_warmup", warmup.guarded, takes=2)


def hook_diffusers(module: Any, patches: Patches) -> None:
    if hasattr(module, "ModelMixin"):
        hook_loads(module.ModelMixin, patches)
    if hasattr(module, "_caching_allocator_warmup"):
        patches.wrap(module, "_caching_allocator_warmup", warmup.guarded, takes=2)


def hook_dispatch(module: Any, patches: Patches) -> None:
    """By what dispatch_model and cpu_offload call, since libraries have those under their own names already."""
    for name in ("attach_align_device_hook_on_blocks", "attach_align_device_hook"):
        patches.wrap(module, name, _dispatch, takes=1)


def hook_loads(kind: type, patches: Patches) -> None:
    patches.wrap_class(kind, "from_pretrained", _from_pretrained, takes=1)


def _from_pretrained(call: Call, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    source = _shown(args[0] if args else kwargs.get("pretrained_model_name_or_path"))
    report, began = functools.partial(ambient.observing, _PART, _loaded, kind, source), time.time()
    _loading.depth += 1
    try:
        loaded = call(kind, *args, **kwargs)
    except BaseException as error:
        _loading.depth -= 1
        report(None, began, error)
        raise
    _loading.depth -= 1
    report(loaded[0] if isinstance(loaded, tuple) else loaded, began, None)
    return loaded


def _shown(source: object) -> str:
    """A URL can carry a token."""
    return Path(redacted(str(source)).partition("?")[0]).name if "://" in str(source) else str(source)


def _loaded(kind: type, source: str, loaded: Any, began: float, error: BaseException | None) -> None:
    parts = [loaded] if isinstance(loaded, nn.Module) else vars(loaded).values() if loaded is not None else ()
    places: Counter[str] = Counter()
    for part in parts:
        places.update(census.places(part) if isinstance(part, nn.Module) else {})
    moves.report("load", kind.__name__, source, ", ".join(places), places.total() if places else None, began, error)
    if isinstance(loaded, nn.Module):
        ambient.tell(census.table(loaded))
    if not _loading.depth:
        ambient.flush()


def _dispatch(call: Call, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    before, began = ambient.observing(_PART, census.places, model) or {}, time.time()

    def report(error: BaseException | None) -> None:
        after = census.places(model)
        moved = sum(max(amount - before.get(place, 0), 0) for place, amount in after.items())
        moves.report("dispatch", type(model).__name__, ", ".join(before), ", ".join(after), moved, began, error)

    try:
        result = call(model, *args, **kwargs)
    except BaseException as error:
        ambient.observing(_PART, report, error)
        raise
    ambient.observing(_PART, report, None)
    return result
