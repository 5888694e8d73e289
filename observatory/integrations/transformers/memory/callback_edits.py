"""Notices what callbacks change within a window, since a replay calls none of them."""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from observatory.core.patching import Call, Patches
from observatory.integrations.transformers import adapter

if TYPE_CHECKING:
    from observatory.integrations.transformers.session import Session

_Versions = list[tuple[int, int]]


class CallbackEdits:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self.seen: str | None = None  # what, and in which event. The window clears it when it begins.

    def watch(self, event: str, patches: Patches) -> None:
        patches.wrap(self._session.trainer.callback_handler, event, functools.partial(self._watching, event))

    def _watching(self, event: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self.seen:
            return call(*args, **kwargs)
        before = self._state(event)
        control = call(*args, **kwargs)
        if changed := [what for what, versions in self._state(event).items() if versions != before[what]]:
            self.seen = f"{changed[0]} in {event}"
        return control

    def _state(self, event: str) -> dict[str, _Versions]:
        weights = adapter.optimized_parameters(self._session.trainer)
        state = {"the gradients": _versions(weight.grad for weight in weights)}
        if event != "on_step_begin":  # after which a replay begins
            state |= {"a weight": _versions(weights), "a buffer": _versions(self._session.buffers.listed())}
        return state


def _versions(tensors: Iterable[torch.Tensor | None]) -> _Versions:
    return [(id(tensor), tensor._version) for tensor in tensors if tensor is not None]
