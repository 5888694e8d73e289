"""The private names of a stream of `datasets`, and what differs between its releases."""

import contextlib
from importlib.metadata import version
from typing import Any

from packaging.version import Version

from observatory.core.text import counted


def describe_stream(stream: Any) -> str:
    """Its stages and shards, or the class of any other stream."""
    source = getattr(stream, "_ex_iterable", None)
    return type(stream).__name__ if source is None else _describe_stages(source)


def state_loses_rows(stream: Any) -> bool:
    """Its state leaves out the rows in a shuffle buffer. In older releases the state also runs ahead."""
    source = getattr(stream, "_ex_iterable", None)
    return source is not None and _loses_rows(source)


def forget_starting_state(stream: Any) -> None:
    """Some releases would begin every later epoch at the loaded state too."""
    if getattr(stream, "_starting_state_dict", None) is not None:
        stream._starting_state_dict = None


def _inner_stages(source: Any) -> list[Any]:
    inner = (getattr(source, "ex_iterable", None), *getattr(source, "ex_iterables", ()))
    return [stage for stage in inner if stage is not None]


def _loses_rows(source: Any) -> bool:
    stage = type(source).__name__
    right_since = "5.0.1" if stage.startswith(("Mapped", "Filtered")) else "3.6.0"
    is_old = Version(version("datasets")) < Version(right_since)
    return is_old or "BufferShuffled" in stage or any(map(_loses_rows, _inner_stages(source)))


def _describe_stages(source: Any) -> str:
    inner = ", ".join(map(_describe_stages, _inner_stages(source)))
    with contextlib.suppress(AttributeError, NotImplementedError):
        inner = inner or counted(source.num_shards, "shard")
    size = getattr(source, "batch_size", None) if getattr(source, "batched", True) else None  # its state counts those
    return f"{type(source).__name__.removesuffix('ExamplesIterable')}({inner})" + (f" by {size}" if size else "")
