"""Notes the mean losses that torch builds from several operations, which the autograd graph does not show as one."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.nn import functional

from observatory.core.patching import Call, Patches


@contextlib.contextmanager
def noting_means(nodes: list[object]) -> Iterator[None]:
    """Cross-entropy with label smoothing or soft labels, and the KL divergence of distillation."""

    def cross_entropy(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        loss = call(*args, **kwargs)
        has_options = len(args) > 2 or any(kwargs.get(old) is not None for old in ("size_average", "reduce"))
        is_soft = len(args) < 2 or args[1].is_floating_point()  # then class weights are a factor
        if kwargs.get("reduction", "mean") == "mean" and not (
            has_options or (is_soft and kwargs.get("weight") is not None)
        ):
            nodes.append(loss.grad_fn)
        return loss

    def kl_div(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        loss = call(*args, **kwargs)
        if kwargs.get("reduction") == "batchmean":
            nodes.append(loss.grad_fn)
        return loss

    with Patches() as patches:
        patches.wrap(functional, "cross_entropy", cross_entropy)
        patches.wrap(functional, "kl_div", kl_div)
        yield
