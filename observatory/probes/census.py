"""Where a model's parameters really are."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from observatory.compat.offload import accelerate_hook
from observatory.core.events import Placement
from observatory.probes.shards import local_part


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    """Of a sharded tensor, this rank's part."""
    local = (local_part(tensor) for tensor in tensors if not nn.parameter.is_lazy(tensor))
    return sum(tensor.numel() * tensor.itemsize for tensor in local)


def place_of(device: torch.device) -> str:
    return "host" if device.type == "cpu" else str(device)


def offload_hooks(module: nn.Module) -> Iterator[Any]:
    """accelerate's hooks on this module that keep its weights elsewhere, and leave it placeholders on meta."""
    hook = accelerate_hook(module)
    return (
        each
        for each in getattr(hook, "hooks", [hook])
        if getattr(each, "weights_map", None) is not None and each.offload
    )


def is_offloaded(model: nn.Module) -> bool:
    return any(any(offload_hooks(module)) for module in model.modules())


def places(model: nn.Module) -> dict[str, int]:
    kept: dict[nn.Parameter, str] = {}
    for module in model.modules():
        for hook in offload_hooks(module):
            for name, weight in module.named_parameters(recurse=hook.place_submodules):
                kept.setdefault(weight, kept_at(hook.weights_map, name))
    found: Counter[str] = Counter()
    for weight in model.parameters():
        place = kept[weight] if weight.is_meta and weight in kept else place_of(local_part(weight).device)
        found[place] += bytes_of([weight])
    return dict(found)


def table(model: nn.Module, states_per_weight: float | None = None, capacity: int | None = None) -> Placement:
    trained = bytes_of(weight for weight in model.parameters() if weight.requires_grad)
    state = None if states_per_weight is None else round(states_per_weight * trained)
    return Placement(type(model).__name__, places(model), trained, state, capacity)


def kept_at(weights: Any, name: str) -> str:
    while hasattr(weights, "prefix"):
        weights, name = weights.dataset, weights.prefix + name
    return "host" if name in getattr(weights, "state_dict", weights) else "disk"
