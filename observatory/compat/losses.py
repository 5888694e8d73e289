"""Where transformers keeps its loss functions, and what a loss in slices must ask of torch."""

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


def retains_graph() -> bool:
    """Within a backward pass: whether another may follow."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_only_holder(tensor: torch.Tensor) -> bool:
    """Whether no other tensor views its memory, and no Python object keeps its storage."""
    return _holders(tensor) == _holders(torch.empty(1, device="cpu"))


def _holders(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)
