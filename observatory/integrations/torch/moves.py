"""Hooks `Module.to`, `Module.cpu`, `Module.cuda` and their like."""

import functools
import inspect
import traceback
import weakref
from typing import Any

import torch
from torch import nn

from observatory.compat.torch import custom_backend_name, parse_to
from observatory.core.patching import Call, Patches, Shared
from observatory.integrations.hooks import isolated_hooks
from observatory.loading import moves

# peft makes an adapter on the host and moves it to its layer's device. On meta that would lose its initial values.
initial_values: weakref.WeakKeyDictionary[nn.Module, dict[str, torch.Tensor]] = weakref.WeakKeyDictionary()


def _hook_moves(patches: Patches) -> None:
    hooks = isolated_hooks("Watching device moves", patches)
    for name in {"to", "cpu", "cuda", "xpu", custom_backend_name()}:
        if hasattr(nn.Module, name):
            hooks.wrap_class(nn.Module, name, functools.partial(_move, name))
    patches.on_undo(moves.forget_lines)


HOOKS = Shared(_hook_moves)


def hook(torch_module: object, patches: Patches) -> None:
    HOOKS.hold(patches)


def _move(method: str, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or moves.is_unreported() or (target := _target(method, args, kwargs)) is None:
        return call(module, *args, **kwargs)
    if target.type == "meta" and _is_called_by_peft():
        dtype = parse_to(*args, **kwargs)[1]
        if values := {name: w.detach().to(dtype) for name, w in module.named_parameters() if not w.is_meta}:
            initial_values[module] = values
    with moves.reported(module, target):
        return call(module, *args, **kwargs)


def _target(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device | None:
    try:
        if method == "to":
            return parse_to(*args, **kwargs)[0]
        index = args[0] if args else kwargs.get("device")
        return torch.device(method, index) if isinstance(index, int) else torch.device(index or method)
    except (TypeError, RuntimeError):  # the call itself will say what is wrong
        return None


def _is_called_by_peft() -> bool:
    packages = (
        str(frame.f_globals.get("__name__")).partition(".")[0]
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    return next((package for package in packages if package != "observatory"), None) == "peft"
