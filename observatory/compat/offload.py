"""The private names of accelerate's offload hooks. This module does not import accelerate."""

from typing import Any

from torch import nn

_HOOK = "_hf_hook"


def accelerate_hook(module: nn.Module) -> Any:
    """The hook on this very module, or None."""
    return vars(module).get(_HOOK)


def replace_accelerate_hook(module: nn.Module, hook: Any) -> None:
    """Neither detaches the old hook nor initialises the new one."""
    vars(module)[_HOOK] = hook
