"""A forward hook that sees what a model returns, for the length of one call."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from observatory.compat.torch import forward_hooks, is_compiled_in_place

_HOOK_ID = -1  # torch's own count from 0


class OutputHook(functools.partial[None]):
    """A model that is copied or pickled in mid-call, as for an EMA, gets a hook that does nothing."""

    def register(self, model: Any) -> dict[int, Any] | None:
        """Returns the model's table of hooks for `remove`, or None if it cannot be hooked."""
        if not isinstance(model, torch.nn.Module) or is_compiled_in_place(model):  # which would trace it
            return None
        hooks = forward_hooks(model)
        hooks[_HOOK_ID] = self
        return hooks

    @staticmethod
    def remove(hooks: dict[int, Any]) -> None:
        hooks.pop(_HOOK_ID, None)

    def __deepcopy__(self, memo: object) -> Callable[..., None]:
        return _ignore

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (sys.audit, "observatory.ignored")  # which loads without this package


def _ignore(module: object, inputs: object, output: object) -> None:
    return None
