"""Reads from the autograd graph what each module keeps for the backward pass. It needs no hook on the model."""

import gc
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from observatory.compat.graph_nodes import output_shapes, saved_by, sequence_number
from observatory.memory.breakdown.layout import Layout, storage_of


class Graph:
    """A node that uses a weight belongs to the weight's module. One that uses none lies between two that do."""

    def __init__(
        self, roots: Iterable[Any], layout: Layout, weights: Mapping[int, int], seen_in: Mapping[int, str], last: str
    ) -> None:
        """`weights` has their ids by address, `seen_in` the modules of some nodes, and `last` is the running one."""
        self._layout, self._weights, self._seen_in = layout, weights, seen_in
        self._nodes = sorted(_reachable(roots), key=sequence_number)
        self._known = [self._module_known(node) for node in self._nodes]
        self._next = list(_filled(self._known[::-1], last))[::-1]

    def module_of(self, node: Any) -> str | None:
        """Of a node whose backward failed. Without one: of the first that autograd has not yet run and freed."""
        fits = (each is node if node else any(True for _ in saved_by(each)) for each in self._nodes)
        if (index := max((index for index, is_it in enumerate(fits) if is_it), default=None)) is None:
            return self._owner(getattr(node, "variable", None), node)
        return self._layout.around(list(_filled(self._known, ""))[index], self._next[index])

    def kept(self, counted: set[int]) -> Iterator[tuple[str, torch.UntypedStorage]]:
        """Each saved storage whose address is not yet `counted`, with its layer."""
        for node, module in zip(self._nodes, self._next, strict=True):
            for storage in (storage for saved in saved_by(node) for storage in _unboxed(saved)):
                if storage.data_ptr() not in counted:
                    counted.add(storage.data_ptr())
                    yield self._layout.layer_of(module), storage

    def logit_counts(self) -> set[int]:
        """The elements of the logits and of each tensor that was made from them, also once they are freed."""
        outside = (node for node, module in zip(self._nodes, self._next, strict=True) if self._is_outside(module))
        shapes = (shape for node in outside if _is_of_rows(node) for shape in output_shapes(node))
        return {math.prod(shape) for shape in shapes if len(shape) > 1 and shape[-1] == self._layout.vocabulary}

    def casts_weights(self) -> bool:
        """As autocast does."""
        casts = (node for node in self._nodes if node.name().startswith("ToCopy"))
        return any(hasattr(node.next_functions[0][0], "variable") for node in casts)

    def _is_outside(self, module: str) -> bool:
        return not self._layout.is_in_layer(module)

    def _module_known(self, node: Any) -> str | None:
        if (module := self._seen_in.get(sequence_number(node))) is not None:
            return module
        trained = (getattr(edge, "variable", None) for edge, _ in node.next_functions)
        frozen = (saved for saved in saved_by(node) if isinstance(saved, torch.Tensor))
        return next((name for each in (*trained, *frozen) if (name := self._owner(each, node)) is not None), None)

    def _owner(self, tensor: torch.Tensor | None, node: Any) -> str | None:
        if tensor is None:
            return None
        owners = self._layout.owners.get(id(tensor))
        if not owners and (storage := storage_of(tensor)) is not None:
            owners = self._layout.owners.get(self._weights.get(storage.data_ptr(), 0))
        return owners[0 if node.name().startswith("Embedding") else -1] if owners else None


def _is_of_rows(node: Any) -> bool:
    """The head's transposed weight ends in the vocabulary too."""
    return not node.name().startswith("TBackward")


def _reachable(roots: Iterable[Any]) -> set[Any]:
    """Without the leaves, which have no place in the order."""
    found, waiting = set[Any](), list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in found and not hasattr(node, "variable"):
            found.add(node)
            waiting += [edge for edge, _ in node.next_functions]
    return found


def _filled(known: Sequence[str | None], first: str) -> Iterator[str]:
    for module in known:
        yield (first := first if module is None else module)


def _unboxed(saved: object, depth: int = 2) -> Iterator[torch.UntypedStorage]:
    """A saved-tensor hook may have put it into a box of any kind."""
    if isinstance(saved, torch.Tensor):
        yield from () if (storage := storage_of(saved)) is None else (storage,)
    elif isinstance(saved, torch.UntypedStorage):
        yield saved
    elif depth and not (callable(saved) or isinstance(saved, list | set)):
        for inner in gc.get_referents(saved):
            for each in inner.values() if type(inner) is dict else (inner,):
                yield from _unboxed(each, depth - 1)
