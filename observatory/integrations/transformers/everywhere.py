"""What install() does to Trainer: each one gets the callback, and can be built although its model does not fit."""

import functools
import traceback
from typing import Any

import torch
from torch import nn

from observatory.core.oom import is_oom
from observatory.core.patching import Call, Patches
from observatory.core.settings import Settings
from observatory.integrations.hooks import isolated_hooks
from observatory.runtime import ambient


def hook(module: Any, patches: Patches) -> None:
    from observatory.compat.transformers import MOVE_MODEL  # not before now: it imports the module that is being hooked

    isolated_hooks("Adding the callback", patches).wrap_class(module.Trainer, "__init__", _init)
    isolated_hooks("Placing a new Trainer's model", patches).wrap_class(
        module.Trainer, MOVE_MODEL, _move_model, takes=3
    )


def _init(call: Call, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    from observatory.integrations.transformers import (
        entry,  # not before now: it imports the module that is being hooked
    )
    from observatory.integrations.transformers.callbacks import ObservatoryCallback

    given = [kwargs.get("callbacks"), *args]
    own = [
        c
        for each in given
        if isinstance(each, list)
        for c in each
        if isinstance(getattr(c, "settings", None), Settings)
    ]
    callback = None if own else ObservatoryCallback()
    with Patches() as patches:
        patches.set(trainer, "_observatory_settings", callback.settings if callback else own[0].settings)
        call(trainer, *args, **kwargs)
    if callback and not any(hasattr(type(c), "observatory_plugins") for c in trainer.callback_handler.callbacks):
        trainer.add_callback(callback)
        entry.observe(trainer)


def _move_model(call: Call, trainer: Any, model: nn.Module, device: torch.device, *args: Any, **kwargs: Any) -> Any:
    """Only within Trainer(). The callback takes it from there, when it is known whether the model is to train."""
    from observatory.integrations.transformers import model_fit

    settings = vars(trainer).get("_observatory_settings")
    if settings is None:
        return call(trainer, model, device, *args, **kwargs)
    allowed = settings.allows(model_fit.SWITCH)
    if allowed and model_fit.is_offloaded(model):
        return None
    try:
        return call(trainer, model, device, *args, **kwargs)
    except Exception as error:
        if not (is_oom(error) or model_fit.is_offloaded(model)):
            raise
        if not allowed or model_fit.obstacle(trainer, model):
            ambient.observing(
                "Explaining a placement", functools.partial(model_fit.explain_refusal, trainer, model, settings)
            )
            raise
        traceback.clear_frames(error.__traceback__)
    model_fit.stream(model, device)
    return None
