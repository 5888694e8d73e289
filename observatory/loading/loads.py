"""Wrappers that report each `from_pretrained`, and each dispatch of a model over several devices."""

import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

from torch import nn

from observatory.core.patching import Call
from observatory.core.privacy import redacted
from observatory.loading import moves
from observatory.probes import census
from observatory.runtime import ambient

TITLE = "Watching loads"


class _Loading(threading.local):
    depth = 0  # a pipeline loads its models


_loading = _Loading()


def around_load(call: Call, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    source = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    loaded, failure, began = None, None, time.time()
    _loading.depth += 1
    try:
        return (loaded := call(kind, *args, **kwargs))
    except BaseException as error:
        failure = error
        raise
    finally:
        _loading.depth -= 1
        ambient.observing(TITLE, _report_load, kind, source, loaded, began, failure)  # a fault must not stop a retry
        del failure


def _report_load(kind: type, source: object, loaded: Any, began: float, error: BaseException | None) -> None:
    loaded = loaded[0] if isinstance(loaded, tuple) else loaded  # with output_loading_info
    models = [loaded] if isinstance(loaded, nn.Module) else vars(loaded).values() if loaded is not None else ()
    places: Counter[str] = Counter()
    for model in models:
        places.update(census.places(model) if isinstance(model, nn.Module) else {})
    moved = places.total() if places else None
    moves.report("load", kind.__name__, _without_secrets(source), ", ".join(places), moved, began, error)
    if isinstance(loaded, nn.Module):
        ambient.tell(census.table(loaded))
    if not _loading.depth:
        ambient.flush()


def _without_secrets(source: object) -> str:
    """A URL can carry a token."""
    return Path(redacted(str(source)).partition("?")[0]).name if "://" in str(source) else str(source)


def around_dispatch(call: Call, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    before, failure, began = census.places(model), None, time.time()
    try:
        return call(model, *args, **kwargs)
    except BaseException as error:
        failure = error
        raise
    finally:
        after = census.places(model)
        moved = sum(max(amount - before.get(place, 0), 0) for place, amount in after.items())
        moves.report("dispatch", type(model).__name__, ", ".join(before), ", ".join(after), moved, began, failure)
        del failure
