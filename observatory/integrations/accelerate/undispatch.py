"""Undoes accelerate's offload, which is for inference: its parameters are placeholders on meta, and never train."""

import copy
import math
from collections import Counter
from typing import Any

import torch
from accelerate.hooks import ModelHook, remove_hook_from_module
from torch import nn

from observatory.compat.loading import kept_in_float32, tied_weight_names
from observatory.compat.offload import accelerate_hook, replace_accelerate_hook
from observatory.compat.torch import buffer_table, version_of
from observatory.core.errors import PlacementError
from observatory.core.text import listed
from observatory.integrations.torch.moves import initial_values
from observatory.probes import census


def undispatch(model: nn.Module) -> list[str]:
    """Brings the offloaded weights to the host, as the same Parameter objects, which an optimizer may hold already.

    Returns the names of the adapters that had to be initialised again. If it raises, nothing has been changed.
    """
    values, buffers = _stored(model)
    for module in model.modules():
        for name, value in initial_values.get(module, {}).items():
            weight = module.get_parameter(name)
            values.setdefault(weight, value.to(weight.dtype))
    lost = {name: w for name, w in model.named_parameters() if w.is_meta and w not in values}
    tied, loose = _tied_names(model), _come_untied(model)
    changed = _written_to(model) | {weight for weight, value in values.items() if value.shape != weight.shape}
    if names := [name for name, weight in model.named_parameters() if weight in changed]:
        raise PlacementError(f"What was done to {listed(names)} on meta was lost.")
    if unknown := [name for name in lost if name not in tied and not _is_plain_lora(model, name)]:
        raise PlacementError(f"The values of {listed(unknown)} were lost when they were moved to meta.")
    for weight, value in values.items():
        _fill(weight, value)
    for (module, name), value in buffers.items():
        buffer_table(module)[name] = value.cpu()
    for name, weight in lost.items():
        _fill(weight, torch.zeros(weight.shape, dtype=weight.dtype))
        if ".lora_A." in name:
            nn.init.kaiming_uniform_(weight, a=math.sqrt(5))  # peft's default
    for module in model.modules():
        if accelerate_hook(module):
            replace_accelerate_hook(module, ModelHook())  # its own detaching would put the placeholders back
            remove_hook_from_module(module)
        for name in ("hf_device_map", "to", "cuda", "npu", "xpu"):  # older releases leave their refusal to move
            vars(module).pop(name, None)
    for module in loose:
        module.tie_weights()  # type: ignore[operator]
    return [name for name in lost if name not in tied]


def _stored(model: nn.Module) -> tuple[dict[nn.Parameter, torch.Tensor], dict[tuple[nn.Module, str], torch.Tensor]]:
    values, buffers, kept = {}, {}, kept_in_float32(model)
    for module in model.modules():
        for hook in census.offload_hooks(module):
            for name, weight in module.named_parameters(recurse=hook.place_submodules):
                is_due = weight.is_meta and weight not in values
                if is_due and (value := _load(hook, name, weight, kept.get(weight))) is not None:
                    values[weight] = value
            for name, buffer in module.named_buffers(recurse=hook.place_submodules):
                if buffer.is_meta and (value := _load(hook, name, buffer)) is not None:
                    path, _, leaf = name.rpartition(".")
                    buffers[module.get_submodule(path), leaf] = value
    return values, buffers


def _written_to(model: nn.Module) -> set[nn.Parameter]:
    """Only the placeholder of a weight on the host is known to begin at version 0."""
    return {
        weight
        for module in model.modules()
        for hook in census.offload_hooks(module)
        for name, weight in module.named_parameters(recurse=hook.place_submodules)
        if weight.is_meta and version_of(weight) and census.kept_at(hook.weights_map, name) == "host"
    }


def _load(hook: Any, name: str, placeholder: torch.Tensor, kept_as: torch.dtype | None = None) -> torch.Tensor | None:
    loader = hook.weights_map
    while hasattr(loader, "prefix"):
        loader, name = loader.dataset, loader.prefix + name
    on_disk, dtype = census.kept_at(loader, name) == "disk", placeholder.dtype
    if on_disk and "safetensors_file" in (entry := getattr(loader, "index", {}).get(name, {})):
        loader = copy.copy(loader)
        loader.device = None  # or it would pass through the device, which may be full
        if kept_as or not placeholder.is_floating_point():  # the entry would round it to the dtype of the rest
            loader.index, dtype = {name: {key: entry[key] for key in entry if key != "dtype"}}, kept_as or dtype
    try:
        value: torch.Tensor = loader[name]
    except KeyError:
        return None
    return None if value.is_meta else value.to(dtype, copy=on_disk)  # a mapped file must not be trained in place


def _fill(weight: nn.Parameter, value: torch.Tensor) -> None:
    real = nn.Parameter(value.detach().cpu(), weight.requires_grad)
    vars(real).update(vars(weight))
    torch.utils.swap_tensors(weight, real)


def _tied_names(model: nn.Module) -> set[str]:
    """Those that tie_weights() will fill."""
    return {
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        if getattr(getattr(module, "config", None), "tie_word_embeddings", False)
        for name in tied_weight_names(module)
    }


def _come_untied(model: nn.Module) -> list[nn.Module]:
    """Models whose tied weight the offload has parted from its twin. One that the user has replaced is not on meta."""
    loose = []
    for module in model.modules():
        if names := hasattr(type(module), "tie_weights") and tied_weight_names(module):
            weights = dict(module.named_parameters(remove_duplicate=False))
            uses = Counter(weights.values())
            if any(name in weights and weights[name].is_meta and uses[weights[name]] == 1 for name in names):
                loose.append(module)
    return loose


def _is_plain_lora(model: nn.Module, name: str) -> bool:
    config = getattr(model, "peft_config", {}).get(name.split(".")[-2]) if "." in name else None
    return (".lora_A." in name or ".lora_B." in name) and getattr(config, "init_lora_weights", None) is True
