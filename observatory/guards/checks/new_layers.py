"""Finds the frozen layers that `from_pretrained` did not find in its checkpoint, and so drew at random."""

import math
from typing import Any

import torch
from torch import nn

from observatory.compat import checkpoint_origin as compat
from observatory.guards.checks.weight_files import Stored, pretrained_files, stored_in

_DRAWN = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)  # and plain embeddings. A subclass of those is often a table.
_MOST_NEW = 0.5  # of the layers. Beyond that the files are not the ones that it was loaded from, or are laid out anew.
_ELEMENTS = 16


def new_layers(model: Any) -> list[nn.Module]:
    """Of a transformers model. It syncs only for a layer that the files lack under its name."""
    source = compat.source_of(model.config)
    apart = [each for each in model.modules() if _source(each) not in ("", source[0])]  # such as a vision tower
    skipped = {module for each in apart for module in each.modules()}
    layers = {
        compat.without_wrappers(f"{name}.weight"): module
        for name, module in model.named_modules()
        if _is_frozen_layer(module) and module not in skipped
    }
    if all(compat.was_loaded(module.weight) for module in layers.values()):
        return []
    try:
        stored = [each for file in pretrained_files(*source) for each in stored_in(file)]
    except Exception:  # each reader has errors of its own
        return []
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    unclaimed = {(each.name.removeprefix(prefix), each.shape): each for each in stored}
    # Embeddings that were resized are saved by peft, and a tied weight is stored under one of its names.
    found = {module.weight for name, module in layers.items() if _claim(unclaimed, name.removeprefix(prefix), module)}
    found |= {getattr(each, "weight", None) for each in _vocabulary_layers(model)}
    new = [
        module
        for name, module in layers.items()
        if not (module.weight in found or compat.was_loaded(module.weight) or compat.is_absent_on_purpose(model, name))
        if not any(_holds(each, module.weight) for each in unclaimed.values())  # under an older name
    ]
    is_plausible = bool(stored) and len(new) <= _MOST_NEW * len(layers)
    return [module for module in new if is_plausible and _looks_untrained(module, model.config)]


def _source(module: nn.Module) -> str:
    return compat.source_of(vars(module).get("config"))[0]


def _is_frozen_layer(module: Any) -> bool:
    if not (isinstance(module, _DRAWN) or type(module) is nn.Embedding):
        return False
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return type(weight) is nn.Parameter and weight.is_floating_point() and not (weight.requires_grad or weight.is_meta)


def _claim(unclaimed: dict[tuple[str, tuple[int, ...]], Stored], name: str, module: Any) -> bool:
    return unclaimed.pop((name, tuple(module.weight.shape)), None) is not None


def _vocabulary_layers(model: Any) -> list[Any]:
    try:
        inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    except (NotImplementedError, AttributeError):
        return []
    return [inputs, outputs]


def _holds(stored: Stored, weight: Any) -> bool:
    if stored.shape != tuple(weight.shape):
        return False
    rows = (row.detach().flatten()[:_ELEMENTS].cpu().float() for row in (stored.first_row(), weight[:1]))
    return torch.allclose(next(rows), next(rows), rtol=0.01, atol=1e-6)


def _looks_untrained(module: Any, config: Any) -> bool:
    """The script may have loaded it from another file."""
    weight, bias = module.weight.detach().flatten()[:4096].cpu().float(), getattr(module, "bias", None)
    if len(weight) < 2 or not weight.std():  # a constant is the same at each load
        return False
    if bias is not None and not bias.any():
        return True
    spreads = getattr(config, "initializer_range", None) or 0.02, 1 / math.sqrt(3 * module.weight[0].numel())
    return any(abs(weight.std() / spread - 1) < 4 / math.sqrt(2 * len(weight)) for spread in spreads)
