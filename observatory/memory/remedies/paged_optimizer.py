"""Keeps the optimizer's state on the host, and pages it through the device for its step.

The arithmetic stays on the device, so it rounds as before.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import torch
from torch import nn, optim

from observatory.compat.torch import step_hooks, without_step_hooks
from observatory.core.patching import Call, temporarily
from observatory.memory.failure import Failure
from observatory.memory.gauges import Gauges
from observatory.memory.remedies.host_weights import put, unshare_storage
from observatory.memory.remedies.inference_mode import outside_inference_mode
from observatory.memory.remedies.optimizer_state import allocate_state, try_scratch
from observatory.memory.remedies.pages import Pages
from observatory.memory.remedies.remedy import ALREADY_ON, HOST_IS_FULL, Remedy
from observatory.probes import traffic

# The optimizers that step each parameter on its own.
_PAGEABLE = (
    optim.Adam,
    optim.AdamW,
    optim.SGD,
    optim.RMSprop,
    optim.Adagrad,
    optim.Adamax,
    optim.Adadelta,
    optim.NAdam,
    optim.RAdam,
)
# The keys of their state that are offloaded. The step count is not, nor what a wrapper such as Lookahead adds.
_PAGED = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col", "exp_inf"}
_PAGED |= {"momentum_buffer", "square_avg", "grad_avg", "acc_delta", "sum"}
_VIA = "optimizer"
_ONLOAD_HOOK = "_observatory_return_hook"

_Slot = tuple[dict[str, Any], str]


class PagedOptimizer(Remedy):
    switch = "offload-optimizer"
    label = "optimizer state on the host"
    exact = True
    helps_in = ("data", "forward", "backward", "clipping", "optimizer")

    def __init__(self, gauges: Gauges, optimizer: Any, device: torch.device) -> None:
        super().__init__(gauges)
        self._device = device
        self.engaged = False
        self.is_applying = False  # inside the optimizer's own step, where a failure cannot be retried
        self.pages_done = self.largest_page = 0  # in bytes of weights
        self._has_begun = False  # a step is under way, and its pre-hooks have run
        self._is_shared = False  # `state_dict()` has handed out the state's tensors since the last step
        self._attach(optimizer)

    def follow(self, optimizer: Any) -> None:
        """Switches to this optimizer, if the loop has replaced the last one."""
        if optimizer is not self._optimizer:
            self.leave()
            self._attach(optimizer)
            if self.engaged and self.is_possible:
                self.engage()

    def _attach(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._pages = Pages(optimizer, is_elementwise=type(optimizer) in _PAGEABLE)
        if handle := vars(optimizer).pop(_ONLOAD_HOOK, None):
            handle.remove()

    @property
    def is_possible(self) -> bool:
        return is_pageable(self._optimizer)

    def obstacle(self, failure: Failure) -> str | None:
        if self.engaged:
            return ALREADY_ON
        if failure.on_host or failure.memory is None:
            return HOST_IS_FULL
        if not self.is_possible:
            return f"{type(self._optimizer).__name__} is not known to step each parameter on its own"
        trained = sum(weight.nbytes for weight in _weights(self._optimizer) if weight.requires_grad)
        return self.lacks_host_room(self.resting_bytes() or 2 * trained, margin=1.2)

    @outside_inference_mode()
    def engage(self) -> None:
        for state, key in _slots(self._optimizer, _weights(self._optimizer)):
            state[key] = state[key].cpu()
        self.engaged = True

    def lift(self) -> None:
        try:
            _onload_state(self._optimizer)
        except BaseException:
            self.engage()
            raise
        self.engaged = False

    def resting_bytes(self) -> int:
        return sum(state[key].nbytes for state, key in _slots(self._optimizer, _weights(self._optimizer)))

    def leave(self) -> None:
        """At the end of a run the state stays on the host, until someone steps the optimizer again."""
        if self.engaged and self.is_possible:
            vars(self._optimizer)[_ONLOAD_HOOK] = self._optimizer.register_step_pre_hook(_onload_state)

    def state_dict(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Wraps `state_dict`. Its caller may keep `state.cpu()` as a copy, so the next step must not write to it."""
        self._is_shared = self.engaged
        return call(*args, **kwargs)

    def _unshare_storage(self) -> None:
        weights = _weights(self._optimizer)
        unshare_storage(weight for weight in weights if weight.grad is not None)
        for state, key in _slots(self._optimizer, weights) if self._is_shared else ():
            state[key] = state[key].clone()
        self._is_shared = False

    def load(self, call: Call, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Wraps `load_state_dict`. It copies, as a move to the device would: the caller may load the same again."""
        if not self.engaged:
            return call(state_dict, *args, **kwargs)
        return load_on_host(self._optimizer, lambda rest: call(rest, *args, **kwargs), state_dict, copies=True)

    def step(self, call: Call, /, *args: Any, **kwargs: Any) -> None:
        """Wraps `step`. After a failure outside `is_applying`, a second call resumes at the page that failed."""
        pre_hooks, post_hooks = step_hooks(optimizer := self._optimizer)
        if not self._has_begun:
            self._unshare_storage()
            self._run_hooks(pre_hooks, args, kwargs)
        self._has_begun = True
        with without_step_hooks(optimizer):
            for open_page in itertools.islice(self._pages, self.pages_done, None):
                with open_page() as page:
                    self._step_page(page, functools.partial(call, *args, **kwargs))
                self.pages_done += 1
        self._run_hooks(post_hooks, args, kwargs)
        self.pages_done, self.saved_bytes, self._has_begun = 0, self.resting_bytes(), False

    def _run_hooks(self, hooks: dict[int, Call], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Once a step, where the optimizer would run them for each page."""
        self.is_applying = True
        for hook in list(hooks.values()):
            hook(self._optimizer, (self._optimizer, *args), kwargs)
        self.is_applying = False

    def _step_page(self, page: dict[str, Any], step: Call) -> None:
        optimizer, start = self._optimizer, perf_counter()
        self.largest_page = max(self.largest_page, sum(weight.nbytes for weight in page["params"]))
        on_host = [(state, key, state[key]) for state, key in _slots(optimizer, page["params"])]
        streamed = [w for w in page["params"] if w.is_cpu and self._device.type != "cpu"]
        moved = sum(host.nbytes for _, _, host in on_host) + sum(weight.nbytes for weight in streamed)
        try:
            with temporarily(optimizer, param_groups=[page]), _onloaded(streamed, self._device):
                _onload_state(optimizer)
                traffic.note(_VIA, "onload", moved + sum(w.nbytes for w in streamed), perf_counter() - start)
                allocate_state(optimizer)
                try_scratch(optimizer)
                self.is_applying, paused = True, perf_counter()
                step()
                self.is_applying, resumed = False, perf_counter()
        finally:
            for state, key, host in on_host:
                state[key] = host if state[key] is host else host.copy_(state[key])
            for state, key in _slots(optimizer, page["params"]):
                state[key] = state[key].cpu()
        traffic.note(_VIA, "offload", moved, perf_counter() - resumed)
        self.seconds += paused - start + perf_counter() - resumed


def is_pageable(optimizer: Any) -> bool:
    kind = type(optimizer)
    return kind in _PAGEABLE or (kind.__module__, kind.__name__) == ("transformers.optimization", "Adafactor")


def is_paged_out(optimizer: Any) -> bool:
    weights = [weight for weight in _weights(optimizer) if not weight.is_cpu]
    return is_pageable(optimizer) and any(state[key].is_cpu for state, key in _slots(optimizer, weights))


def load_on_host(optimizer: Any, load: Call, saved: dict[str, Any], *, copies: bool = False) -> None:
    """As load_state_dict, which would put all the state on the device."""
    tensors = {
        (index, key): value
        for index, state in saved["state"].items()
        for key, value in state.items()
        if _is_paged(key, value)
    }
    rest = {i: {k: v for k, v in state.items() if (i, k) not in tensors} for i, state in saved["state"].items()}
    load(saved | {"state": rest})
    indices = itertools.chain.from_iterable(group["params"] for group in saved["param_groups"])
    weights = dict(zip(indices, _weights(optimizer), strict=True))
    for (index, key), value in tensors.items():
        optimizer.state[weights[index]][key] = value.to("cpu", weights[index].dtype, copy=copies)


def _weights(optimizer: Any) -> list[nn.Parameter]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _slots(optimizer: Any, weights: list[nn.Parameter]) -> list[_Slot]:
    states = [optimizer.state[weight] for weight in weights if weight in optimizer.state]
    return [(state, key) for state in states for key, value in state.items() if _is_paged(key, value)]


def _is_paged(key: str, value: object) -> bool:
    return key in _PAGED and isinstance(value, torch.Tensor) and value.dim() > 0


def _onload_state(optimizer: Any, *hook_arguments: object) -> None:
    for weight in _weights(optimizer):
        for state, key in _slots(optimizer, [weight]):
            state[key] = state[key].to(weight.device)
        state = optimizer.state.get(weight, {})
        if "step" in state and any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups):
            state["step"] = state["step"].to(weight.device)  # loaded for a streamed weight, it is on the host


@contextlib.contextmanager
def _onloaded(weights: list[nn.Parameter], device: torch.device) -> Iterator[None]:
    """Moves streamed weights and their gradients to the device for their step, and copies the new values back."""
    on_host = [(weight, weight.data, weight.grad) for weight in weights]
    try:
        for weight in weights:
            put(weight, device)
        yield
    finally:
        for weight, host, gradient in on_host:
            if not weight.is_cpu:
                weight.grad = None
                weight.data = host.copy_(weight.data)
                weight.grad = gradient
