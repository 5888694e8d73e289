"""Questions about a model that several layers ask."""

from collections.abc import Iterator

from torch import nn


def is_compiled(model: nn.Module) -> bool:
    return any(hasattr(module, "_orig_mod") or module._compiled_call_impl is not None for module in model.modules())


def parameters_behind(loss: object) -> Iterator[nn.Parameter]:
    """Those that its backward pass gives a gradient to."""
    waiting, seen = [getattr(loss, "grad_fn", None)], set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [edge for edge, _ in node.next_functions]
        if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
            yield leaf
