"""Keeps diffusers' group offload right, and sums what it moves."""

import contextlib
import functools
import weakref
from importlib import import_module
from typing import Any

import torch
from torch import nn

from observatory.compat.diffusers import (
    APPLY_GROUP_OFFLOADING,
    group_offload_hook,
    is_written_to_disk,
    remove_group_offload_hooks,
)
from observatory.core.findings import FirstTime, finding
from observatory.core.isolation import user_call
from observatory.core.patching import Call, Patches, Shared
from observatory.core.settings import Settings
from observatory.integrations.accelerate.offload_traffic import timed
from observatory.integrations.diffusers import offload_files
from observatory.integrations.diffusers.components import first_weight, modules_of, settings_for, tidy_forward
from observatory.integrations.diffusers.loop import PipelinePlugin, PipelineStage
from observatory.integrations.hooks import isolated_hooks
from observatory.loading import moves
from observatory.probes import census
from observatory.runtime import ambient

_TITLE = "Correcting group offload"
ENTRY_POINTS = ("encode", "decode", "tiled_encode", "tiled_decode")
_EDITS = ("load_state_dict", "fuse_lora", "unfuse_lora")
_repairs: weakref.WeakKeyDictionary[nn.Module, Patches] = weakref.WeakKeyDictionary()
_inside: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_named: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_bypassed: weakref.WeakSet[Any] = weakref.WeakSet()
_reported_faults = FirstTime()
_applications = [0]
_applying: list[Settings] = []


def _hook_diffusers(patches: Patches) -> None:
    module = import_module("diffusers.hooks.group_offloading")
    patches.on_undo(_undo_repairs)
    hooks = isolated_hooks(_TITLE, patches, _reported_faults)
    hooks.wrap(module, APPLY_GROUP_OFFLOADING, _apply, takes=2)
    hooks.wrap_class(module.ModuleGroup, "onload_", _onload, takes=1)
    hooks.wrap_class(module.ModuleGroup, "offload_", _offload, takes=1)


HOOKS = Shared(_hook_diffusers)


def hook(group_offloading: object, patches: Patches) -> None:
    HOOKS.hold(patches)


class GroupOffloadRepair(PipelinePlugin):
    """What the hooks on diffusers cannot see: models that were offloaded before them, and a pipeline's `fuse_lora`."""

    title = "Correcting the group offload of a pipeline"

    def on_attach(self) -> None:
        self.wrap(PipelineStage.FUSE_LORA, self._fuse)

    def on_component_added(self, module: nn.Module) -> None:
        if module in _repairs or not (hooks := hooks_in(module)):
            return
        for each in hooks:
            each.group.onload_device = each.config.onload_device = _real_device(module, each.config.onload_device)
            if each.group.offload_to_disk_path:
                offload_files.remember(each.group)
        _repair(module, on_disk=bool(hooks[0].group.offload_to_disk_path))

    def _fuse(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as edits:
            for module in modules_of(self.loop.pipe).values():
                if getattr(module, "peft_config", None):
                    edits.enter_context(_editing(module, self.loop.method))
            return call(*args, **kwargs)


def hooks_in(model: nn.Module) -> list[Any]:
    return [hook for module in model.modules() if (hook := group_offload_hook(module))]


def remove(model: nn.Module) -> None:
    for module in model.modules():
        if remove_group_offload_hooks(module):
            tidy_forward(module)
    _repairs.pop(model, Patches()).undo()


def send_home(model: nn.Module) -> None:
    """A forward pass that fails leaves its groups on the device."""
    for group in {each.group for each in hooks_in(model)}:
        group.offload_()


def _editing(model: nn.Module, method: str) -> contextlib.AbstractContextManager[None]:
    groups = {each.group for each in hooks_in(model) if each.group.offload_to_disk_path}
    return offload_files.editing(model, groups, method)


def _apply(call: Call, model: nn.Module, config: Any, /, *args: Any, **kwargs: Any) -> Any:
    _applications[0] += 1
    config.onload_device = _real_device(model, config.onload_device)
    _applying.append(settings_for(model))
    try:
        result = call(model, config, *args, **kwargs)
    finally:
        _applying.pop()
    _repair(model, bool(config.offload_to_disk_path))
    return result


def _real_device(model: nn.Module, asked: torch.device) -> torch.device:
    if asked.type != "meta":
        return asked
    weight, settings = first_weight(model), settings_for(model)
    device = weight.device if weight is not None and not (weight.is_cpu or weight.is_meta) else None
    device = device or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    fixes = settings.allows("execution-device")
    if model not in _named:
        _named.add(model)
        message = f"The group offload of {type(model).__name__} was given meta as its onload_device."
        action = f"It computes on {device} instead." if fixes else settings.why_not("execution-device")
        ambient.tell(finding("meta-execution-device", None, message, action, corrected=fixes, device=str(device)))
    return device if fixes else asked


def _repair(model: nn.Module, on_disk: bool) -> None:
    _repairs.pop(model, Patches()).undo()
    patches = isolated_hooks(_TITLE, _repairs.setdefault(model, Patches()), _reported_faults)
    reference = weakref.ref(model)
    if on_disk:
        patches.hook(model, "state_dict", functools.partial(_state_dict, reference))
        for name in _EDITS:
            if hasattr(type(model), name):
                patches.hook(model, name, functools.partial(_edit, reference, name))
    for name in ENTRY_POINTS:
        if callable(getattr(type(model), name, None)):
            patches.hook(model, name, functools.partial(_enter, reference, name))


def _undo_repairs() -> None:
    _reported_faults.clear()
    while _repairs:
        _repairs.popitem()[1].undo()


def _state_dict(reference: Any, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    return offload_files.state_dict(reference(), call, *args, **kwargs)


def _edit(reference: Any, name: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    model = reference()
    if name == "load_state_dict" and not offload_files.holds_any(
        model, args[0] if args else kwargs.get("state_dict", ())
    ):
        return call(*args, **kwargs)  # as for a new adapter
    with _editing(model, name):
        return call(*args, **kwargs)


def _enter(reference: Any, name: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """The weights that are in no block are one group, which only `forward` brings to the device."""
    model = reference()
    root, settings = group_offload_hook(model), settings_for(model)
    if not root or model in _inside or not _tensors(root.group):
        return call(*args, **kwargs)
    if root not in _bypassed:
        _bypassed.add(root)
        fixes = settings.allows(offload_files.SWITCH)
        message = f"{type(model).__name__}.{name}() bypasses the hook that onloads {len(_tensors(root.group))} tensors."
        action = "They are onloaded for it." if fixes else settings.why_not(offload_files.SWITCH)
        ambient.tell(
            finding(
                "offload-hook-bypassed", None, message, action, severity=None if fixes else "warning", corrected=fixes
            )
        )
    if not settings.allows(offload_files.SWITCH):
        return call(*args, **kwargs)
    _inside.add(model)
    try:
        args, kwargs = user_call(root.pre_forward, model, *args, **kwargs)
        return call(*args, **kwargs)
    finally:
        _inside.discard(model)
        root.post_forward(model, None)


def _tensors(group: Any) -> list[torch.Tensor]:
    inner = [tensor for module in group.modules for tensor in (*module.parameters(), *module.buffers())]
    return [*inner, *group.parameters, *group.buffers]


def _onload(call: Call, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return call(group, *args, **kwargs)
    via = "disk" if group.offload_to_disk_path else "group"
    return timed(via, "onload", census.bytes_of(_tensors(group)), lambda: call(group, *args, **kwargs))


def _offload(call: Call, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return call(group, *args, **kwargs)
    writes = group.offload_to_disk_path and not is_written_to_disk(group)
    if writes:
        settings = _applying[-1] if _applying else ambient.settings()
        offload_files.claim_file(group, _applications[0], settings)
    elif group.offload_to_disk_path or group.stream is not None:  # the device's copy is only dropped
        with moves.unreported():
            return call(group, *args, **kwargs)
    moved = (tensor for tensor in _tensors(group) if writes or not tensor.is_cpu)
    return timed("disk" if writes else "group", "offload", census.bytes_of(moved), lambda: call(group, *args, **kwargs))
