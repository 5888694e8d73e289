"""The private names of diffusers and peft that Observatory uses. This module imports neither."""

from typing import Any

import torch
from torch import nn

EXECUTION_DEVICE = "_execution_device"  # a property of a pipeline
APPLY_GROUP_OFFLOADING = "_apply_group_offloading"  # in diffusers.hooks.group_offloading: (module, config)
ALLOCATOR_WARMUP = "_caching_allocator_warmup"  # in each module that loads a model: (model, device_map, ...)
# The attributes by which an IP-Adapter's processors and peft's layers are turned on and off.
ADAPTER_SWITCHES = ("scale", "_disable_adapters", "_active_adapter")

_REGISTRY = "_diffusers_hook"
_GROUP_OFFLOAD_HOOKS = ("group_offloading", "layer_execution_tracker", "lazy_prefetch_group_offloading")


def execution_device(pipe: Any) -> torch.device | str:
    """Where the pipeline computes. Under offload that is not where its weights are."""
    device: torch.device | str = getattr(pipe, EXECUTION_DEVICE, None) or pipe.device
    return device


def forget_model_offload(pipe: Any) -> None:
    """After its hooks have been removed. Otherwise the pipeline would put them on again at the end of its next call."""
    vars(pipe)["_all_hooks"] = []


def group_offload_hook(module: nn.Module) -> Any:
    """The hook on this very module, or None."""
    registry = vars(module).get(_REGISTRY)
    return registry and registry.get_hook(_GROUP_OFFLOAD_HOOKS[0])


def remove_group_offload_hooks(module: nn.Module) -> bool:
    """Returns whether that took the last of diffusers' hooks off this module."""
    if not (registry := vars(module).get(_REGISTRY)):
        return False
    for name in _GROUP_OFFLOAD_HOOKS:
        _remove_hook(registry, name)
    if not registry.hooks:
        del vars(module)[_REGISTRY]
    return not registry.hooks


def _remove_hook(registry: Any, name: str) -> None:
    """diffusers joins the chain up wrongly below a hook that replaces `forward`, as a cache's does."""
    later = registry._fn_refs[registry._hook_order.index(name) + 1 :] if name in registry.hooks else []
    replaced = later[0].forward if later and later[0].original_forward is not None else None
    registry.remove_hook(name, recurse=False)
    if replaced is not None and later[0].forward is not replaced:
        later[0].original_forward, later[0].forward = later[0].forward, replaced


def is_written_to_disk(group: Any) -> bool:
    """A group writes its file only at its first offload."""
    return bool(group._is_offloaded_to_disk)


def mark_unwritten(group: Any) -> None:
    """Makes the group's next offload write its file, unless that exists."""
    group._is_offloaded_to_disk = False
