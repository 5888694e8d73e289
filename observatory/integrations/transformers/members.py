"""Which parts a Trainer's callbacks ask for, and with which settings."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from transformers import TrainerCallback

from observatory.core.patching import Patches
from observatory.core.settings import Settings
from observatory.integrations.transformers.adapter import NO_HANDLER
from observatory.integrations.transformers.bookkeeper import Bookkeeper
from observatory.integrations.transformers.part import Part
from observatory.integrations.transformers.placement.table import PlacementTable
from observatory.integrations.transformers.step_hooks import StepHooks
from observatory.integrations.transformers.telemetry import Telemetry
from observatory.integrations.transformers.waiting import Waiting

_IN_EACH_STEP = ("on_step_begin", "on_substep_end", "on_pre_optimizer_step", "on_optimizer_step", "on_step_end")


def _members(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callback_handler.callbacks if hasattr(type(callback), "observatory_parts")]


def wanted_parts(trainer: Any) -> dict[type[Part], Settings]:
    """Each part once, with the settings of the callbacks that ask for it."""
    wanted: dict[type[Part], list[Settings]] = {}
    for member in _members(trainer):
        for part in (Bookkeeper, StepHooks, Telemetry, Waiting, PlacementTable, *member.observatory_parts):
            wanted.setdefault(part, []).append(member.settings)
    return {part: Settings.merged(settings) for part, settings in wanted.items()}


def run_settings(trainer: Any) -> Settings:
    """A run only watches if none of its parts corrects."""
    members = _members(trainer)
    settings, wanted = Settings.merged(member.settings for member in members), wanted_parts(trainer)
    modes = {wanted[part].mode for member in members for part in member.observatory_parts}
    return replace(settings, mode="fix") if "fix" in modes else settings


def pass_over_members(trainer: Any, patches: Patches) -> None:
    """Trainer calls each callback at each event. Where ours would do nothing, a built-in does that sooner."""
    for member in _members(trainer):
        for event in _IN_EACH_STEP:
            if _is_inherited(getattr(member, event), event):
                patches.set(member, event, NO_HANDLER)


def has_handler(callbacks: Iterable[object], event: str) -> bool:
    """It may be set on the instance, and Trainer takes any object for a callback."""
    handlers = (getattr(callback, event, NO_HANDLER) for callback in callbacks)
    return not all(handler is NO_HANDLER or _is_inherited(handler, event) for handler in handlers)


def _is_inherited(handler: object, event: str) -> bool:
    return getattr(handler, "__func__", None) is getattr(TrainerCallback, event)
