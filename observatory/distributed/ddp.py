"""Lets one rank redo its part of a step under DistributedDataParallel, while the others wait in the all-reduce."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from observatory.compat.torch import (
    DDP_PRE_FORWARD,
    gradient_hooks,
    has_rebuilt_buckets,
    parameter_table,
    reset_reducer,
    uncompiled,
)
from observatory.core.patching import Call, Patches, temporarily


def find_wrapper(model: nn.Module) -> DistributedDataParallel | None:
    model = uncompiled(model)
    return model if isinstance(model, DistributedDataParallel) else None


class Redo:
    """For ranks that exchange no gradients before their window is over."""

    def __init__(self, count_collectives: Call) -> None:
        self._count = count_collectives
        self._collectives = 0  # those of this window that a redo would repeat

    def start_step(self) -> None:
        self._collectives = 0

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        before = self._count()
        try:
            yield
        finally:
            self._collectives += self._count() - before

    def obstacle(self) -> str | None:
        return "this rank had already begun a collective of this step" if self._collectives else None

    def rewind(self) -> None:
        pass

    def unsynced(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()


class LocalRedo(Redo):
    def __init__(self, wrapper: DistributedDataParallel, count_collectives: Call, patches: Patches) -> None:
        super().__init__(count_collectives)
        self._wrapper = wrapper
        self._prepared = self._redoing = self._reducer_is_stuck = False
        patches.wrap(wrapper, DDP_PRE_FORWARD, self._pre_forward)

    def start_step(self) -> None:
        super().start_step()
        self._prepared = self._redoing = self._reducer_is_stuck = False

    def obstacle(self) -> str | None:
        return "DDP has a static graph" if self._wrapper.static_graph else super().obstacle()

    def rewind(self) -> None:
        self._redoing = True
        wrapper = self._wrapper
        if not wrapper.require_backward_grad_sync:
            return
        # A reset makes the reducer build its buckets anew, which is a collective unless every rank has yet to do it.
        if wrapper.find_unused_parameters or not has_rebuilt_buckets(wrapper):
            reset_reducer(wrapper)
        else:
            self._reducer_is_stuck = True

    @contextlib.contextmanager
    def unsynced(self) -> Iterator[None]:
        """For a pass whose gradients only accumulate."""
        stand_ins = _stand_ins(self._wrapper.module) if self._reducer_is_stuck else contextlib.nullcontext()
        with temporarily(self._wrapper, require_backward_grad_sync=False), stand_ins:
            yield

    def _pre_forward(self, call: Call, /, *inputs: Any, **kwargs: Any) -> Any:
        """It broadcasts the buffers once a window, and the other ranks will not do so again."""
        if self._redoing and self._prepared:
            return inputs, kwargs
        before = self._count()
        result = call(*inputs, **kwargs)
        self._collectives -= self._count() - before
        self._prepared = True
        return result


@contextlib.contextmanager
def _stand_ins(model: nn.Module) -> Iterator[None]:
    """A reducer left in mid-pass would take the next gradients for that pass's. These are free of its hooks."""
    slots = [
        (m, name, w)
        for m in model.modules()
        for name, w in parameter_table(m).items()
        if w is not None and w.requires_grad
    ]
    copies = {weight: nn.Parameter(weight.detach()) for _, _, weight in slots}
    for weight, copy in copies.items():
        copy.grad = weight.grad
        for hook in gradient_hooks(weight).values():
            copy.register_hook(hook)
    for module, name, weight in slots:
        parameter_table(module)[name] = copies[weight]
    try:
        yield
    finally:
        for module, name, weight in slots:
            parameter_table(module)[name] = weight
            weight.grad = copies[weight].grad
