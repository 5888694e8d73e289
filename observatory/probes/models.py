"""Questions about a model that several layers ask."""

from torch import nn


def is_compiled(model: nn.Module) -> bool:
    return any(hasattr(module, "_orig_mod") or module._compiled_call_impl is not None for module in model.modules())
