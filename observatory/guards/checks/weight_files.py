"""The names and shapes of the tensors in files of weights. It loads no tensor whole, and runs no pickle's code."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


class Stored(NamedTuple):
    name: str
    shape: tuple[int, ...]
    first_row: Callable[[], torch.Tensor]


def stored_in(file: Path) -> list[Stored]:
    """Raises if it is no such file."""
    if file.suffix != ".safetensors":
        return list(_nested("", torch.load(file, map_location="cpu", mmap=True, weights_only=True)))
    from safetensors import safe_open

    opened = safe_open(file, "pt")
    parts = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
    return [
        Stored(name, tuple(part.get_shape()), functools.partial(part.__getitem__, slice(1)))
        for name, part in parts.items()
    ]


def pretrained_files(source: str, revision: str | None) -> list[Path]:
    """Of a model's folder, or of its copy in the Hub's cache. Nothing is downloaded."""
    folder, hub = Path(source), sys.modules.get("huggingface_hub")
    if not (source and folder.is_dir()):
        try:
            config = hub and source and hub.try_to_load_from_cache(source, "config.json", revision=revision)
        except ValueError:  # no name of a repository
            return []
        if not (config and isinstance(config, str)):
            return []
        folder = Path(config).parent
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def _nested(name: str, value: Any) -> Iterator[Stored]:
    if isinstance(value, torch.Tensor):
        yield Stored(name, tuple(value.shape), lambda: value[:1])
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _nested(f"{name}.{key}".lstrip("."), item)
