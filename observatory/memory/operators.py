"""Calls an operator again when it has run out of memory. No code of the user's runs twice, and no collective."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from observatory.compat import dispatch
from observatory.compat.saved_tensors import running_node
from observatory.compat.torch import pytree
from observatory.core.patching import Call, Patches
from observatory.memory.retry import until_it_fits
from observatory.probes.streams import is_capturing

MakeRoom = Callable[[Exception], bool]
# In place, but a second call does no harm.
_IDEMPOTENT = ("copy_", "fill_", "zero_", "resize_", "resize_as_")
_UNDECLARED_WRITES = ("batch_norm",)  # to the running statistics


class _Kind(NamedTuple):
    kernel: Callable[[Any, Any, Any], Any]
    is_repeatable: bool
    is_random: bool
    is_collective: bool


class Interceptor:
    """While it is on, each operator of this thread and of its backward passes comes here.

    `new_attempts` is called with the nodes of the live graphs when one has failed. It returns the function that makes
    room after each of that operator's errors, and says whether it could. `on_forward` hears of each operator that runs
    with gradients enabled.
    """

    def __init__(self, device: torch.device, new_attempts: Callable[[list[Any]], MakeRoom], on_forward: Call) -> None:
        self._device, self._new_attempts, self._on_forward = device, new_attempts, on_forward
        self._results = weakref.WeakValueDictionary[int, torch.Tensor]()  # by which the graphs can be found
        self._lock, self._modules = threading.RLock(), 0

    def turn_on(self, patches: Patches) -> bool:
        """Until `patches` is undone. False if this torch does not allow it."""
        if self._modules != len(sys.modules):  # an import may bring operators, and listing them takes milliseconds
            if not dispatch.install(_kernel):
                return False
            self._modules = len(sys.modules)
        _interceptors[thread := threading.get_ident()] = self
        dispatch.set_intercepting(True)
        patches.on_undo(functools.partial(self._turn_off, thread))
        patches.wrap_function(torch.utils, "swap_tensors", self._swap)
        return True

    def _swap(self, call: Call, t1: torch.Tensor, t2: torch.Tensor) -> Any:
        """torch refuses to swap a tensor that has a weak reference."""
        self._results.pop(id(t1), None)
        self._results.pop(id(t2), None)
        return call(t1, t2)

    def _turn_off(self, thread: int) -> None:
        if _interceptors.get(thread) is self:
            del _interceptors[thread]
        if thread == threading.get_ident() and thread not in _interceptors:
            dispatch.set_intercepting(False)
        self._results.clear()

    def call(self, kind: _Kind, keys: Any, args: Any, kwargs: Any) -> Any:
        if is_forward := torch.is_grad_enabled():
            self._on_forward()
        if not kind.is_repeatable:
            result = kind.kernel(keys, args, kwargs)  # the operators that it calls come here in turn
        else:
            with dispatch.unintercepted():
                attempt = functools.partial(kind.kernel, keys, args, kwargs)
                rewind = self._random_rewind(args, kwargs) if kind.is_random else None
                result = self.retrying(attempt, (args, kwargs), rewind)
        if is_forward and type(result) is torch.Tensor:
            self._results[id(result)] = result
        return result

    def retrying(self, attempt: Call, inputs: object = (), rewind: Call | None = None) -> Any:
        attempts: MakeRoom | None = None

        def make_room(error: Exception) -> bool:
            nonlocal attempts
            tensors = [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
            if any(map(dispatch.has_python_dispatch, tensors)):  # a DTensor's operator may hold a collective
                return False
            with self._lock, dispatch.unintercepted():
                attempts = attempts or self._new_attempts(self._graph_ends(tensors))
                has_room = attempts(error)
            if has_room and rewind:
                rewind()
            return has_room

        return until_it_fits(attempt, make_room)

    def _graph_ends(self, inputs: list[torch.Tensor]) -> list[Any]:
        nodes = [running_node()]
        for tensor in (*inputs, *(result() for result in self._results.valuerefs())):
            try:
                nodes.append(None if tensor is None else tensor.grad_fn)
            except RuntimeError:  # a view whose base was written to, in a way that autograd forbids
                continue
        return nodes

    def _random_rewind(self, args: Any, kwargs: Any) -> Call:
        if own := next((each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)), None):
            return functools.partial(own.set_state, own.get_state())
        states = [functools.partial(torch.set_rng_state, torch.get_rng_state())]
        if self._device.type != "cpu" and not is_capturing(self._device):
            module = torch.get_device_module(self._device)
            states.append(functools.partial(module.set_rng_state, module.get_rng_state(self._device), self._device))
        return lambda: [restore() for restore in states]


_interceptors: dict[int, Interceptor] = {}  # by thread
_kinds: dict[str, _Kind] = {}
if hasattr(os, "register_at_fork"):  # a data loader's worker inherits the flag
    os.register_at_fork(after_in_child=_interceptors.clear)


def _kernel(name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    kind = _kinds.get(name) or _kinds.setdefault(name, _kind_of(name))
    # A device's backward pass has a thread of its own.
    interceptor = _interceptors.get(threading.get_ident()) or next(reversed(list(_interceptors.values())), None)
    if interceptor is None:  # leaving `inference_mode()`, for one, puts back the flag that it found
        dispatch.set_intercepting(False)
    elif not kind.is_collective:
        return interceptor.call(kind, keys, args, kwargs)
    with dispatch.unintercepted():  # a collective would pass the flag on to its own threads
        return kind.kernel(keys, args, kwargs)


def _kind_of(full_name: str) -> _Kind:
    """An operator is repeatable if it is known to change nothing before its last allocation, but for a generator."""
    operator = dispatch.operator_named(full_name)
    name, tags = dispatch.name_of(operator), operator.tags
    writes_last = (torch.Tag.pointwise in tags and "foreach" not in name) or name in _IDEMPOTENT
    writes_early = any(part in name for part in _UNDECLARED_WRITES) or (
        dispatch.writes_in_place(operator) and not writes_last
    )
    is_random = torch.Tag.nondeterministic_seeded in tags
    return _Kind(dispatch.kernel_of(operator), not writes_early, is_random, dispatch.is_collective(full_name))
