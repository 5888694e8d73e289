"""Where transformers keeps its loss functions, and what of torch's a loss in slices must not run under."""

import sys
from collections.abc import Callable

import torch

LANGUAGE_LOSSES = ("ForCausalLMLoss", "ForMaskedLMLoss")  # both cast the logits to float32, and take them first


def loss_table() -> dict[str, Callable[..., object]]:
    """From which a model takes its `loss_function` at each call. It is empty until transformers has loaded a model."""
    return getattr(sys.modules.get("transformers.loss.loss_utils"), "LOSS_MAPPING", {})


def is_transformed() -> bool:
    """Whether torch.compile, torch.func or a trace is following this code."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
