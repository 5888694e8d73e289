"""Questions about a model that several layers ask."""

import sys

from torch import nn


def is_compiled(model: nn.Module) -> bool:
    return any(hasattr(module, "_orig_mod") or module._compiled_call_impl is not None for module in model.modules())


def may_run_compiled_code(model: nn.Module) -> bool:
    """A compiled function can be anywhere, but the compiler remembers each back end that it was asked for."""
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    return any(map(callable, backends.values())) or is_compiled(model)
