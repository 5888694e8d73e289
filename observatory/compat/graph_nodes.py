"""Private names through which an autograd graph is read without running any of it."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

MODULE_CALL_CODE = torch.nn.Module._call_impl.__code__  # its frames show which modules are running


def running_node() -> Any:
    """The node whose backward this thread is computing, or None."""
    return torch._C._current_autograd_node()


def sequence_number(node: Any) -> int:
    """A thread numbers its nodes as it makes them, and autograd runs the highest first."""
    return int(node._sequence_nr())


def newest_sequence_number() -> int:
    """Of the node that this thread has made last."""
    return torch._C._autograd._get_sequence_nr() - 1


def output_shapes(node: Any) -> list[Sequence[int]]:
    """Of the forward operation. They outlive its tensors."""
    return [each.shape for each in node._input_metadata if not each.is_nested_tensor]


def saved_by(node: Any) -> Iterator[object]:
    """The tensors that a node still keeps, each as a hook has packed it, if one has. No unpack hook runs."""
    kind: type = type(node)
    for name in _saved_names(kind):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # a list that autograd has freed
            continue
        held = (each.data for each in (saved if isinstance(saved, tuple) else (saved,)) if each is not None)
        yield from (each for each in held if each is not None)


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))
