"""Which parts a Trainer's callbacks ask for, and with which settings."""

from dataclasses import replace
from typing import Any

from observatory.core.settings import Settings
from observatory.trainer.bookkeeper import Bookkeeper
from observatory.trainer.part import Part
from observatory.trainer.placement.table import PlacementTable
from observatory.trainer.telemetry import Telemetry
from observatory.trainer.waiting import Waiting


def _members(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callback_handler.callbacks if hasattr(type(callback), "observatory_parts")]


def wanted_parts(trainer: Any) -> dict[type[Part], Settings]:
    """Each part once, with the settings of the callbacks that ask for it."""
    wanted: dict[type[Part], list[Settings]] = {}
    for member in _members(trainer):
        for part in (Bookkeeper, Telemetry, Waiting, PlacementTable, *member.observatory_parts):
            wanted.setdefault(part, []).append(member.settings)
    return {part: Settings.merged(settings) for part, settings in wanted.items()}


def run_settings(trainer: Any) -> Settings:
    """A run only watches if none of its parts corrects."""
    members = _members(trainer)
    settings, wanted = Settings.merged(member.settings for member in members), wanted_parts(trainer)
    modes = {wanted[part].mode for member in members for part in member.observatory_parts}
    return replace(settings, mode="fix") if "fix" in modes else settings
