"""The private names by which transformers ties weights and picks their dtype. This module does not import it."""

import re
from typing import Any

import torch
from torch import nn


def tied_weight_names(model: nn.Module) -> list[str]:
    """The weights that this model's `tie_weights()` replaces by others."""
    return list(getattr(type(model), "_tied_weights_keys", None) or ())


def kept_in_float32(model: nn.Module) -> dict[nn.Parameter, torch.dtype]:
    """transformers keeps some weights of a half-precision model in float32, but forgets those that it leaves on disk.

    Returns the placeholders of such weights, each with the dtype that it would have had without the offload.
    """
    found: dict[nn.Parameter, torch.dtype] = {}
    for module in model.modules():
        loaded_as = _loaded_as(module)
        if not (pattern := _pattern(module, loaded_as)):
            continue
        kept = [weight for name, weight in module.named_parameters() if re.search(pattern, name)]
        real = {weight.dtype for weight in kept if not weight.is_meta}
        # From 5.0 the placeholders are narrowed too. So are the real ones, if the user has cast the model since.
        widens = hasattr(module, "_get_dtype_plan") and (not real or torch.float32 in real)
        for weight in kept:
            if weight.is_meta:
                found.setdefault(weight, torch.float32 if widens and weight.dtype == loaded_as else weight.dtype)
    return found


def _loaded_as(module: nn.Module) -> Any:
    """A later cast leaves the config as it was."""
    settings = getattr(vars(module).get("config"), "__dict__", {})
    return settings.get("dtype") or settings.get("torch_dtype")


def _pattern(module: nn.Module, loaded_as: Any) -> str:
    names: list[str] = []
    if loaded_as in (torch.float16, torch.bfloat16):
        names += getattr(module, "_keep_in_fp32_modules_strict", None) or ()
    if loaded_as == torch.float16:
        names += getattr(module, "_keep_in_fp32_modules", None) or ()
    return "|".join(name.replace("*", ".*") for name in names)
