"""Notices callbacks that change the gradients within a window, since a replay calls none of them."""

import functools
from typing import TYPE_CHECKING, Any

from observatory.core.patching import Call, Patches
from observatory.trainer import adapter

if TYPE_CHECKING:
    from observatory.trainer.session import Session


class GradientEdits:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self.event: str | None = None  # in which that was seen. The window clears it when it begins.

    def watch(self, event: str, patches: Patches) -> None:
        patches.wrap(self._session.trainer.callback_handler, event, functools.partial(self._watching, event))

    def _watching(self, event: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self.event:
            return call(*args, **kwargs)
        before = self._versions()
        control = call(*args, **kwargs)
        self.event = event if before != self._versions() else None
        return control

    def _versions(self) -> list[tuple[int, int]]:
        gradients = (weight.grad for weight in adapter.optimized_parameters(self._session.trainer))
        return [(id(gradient), gradient._version) for gradient in gradients if gradient is not None]
