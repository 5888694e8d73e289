"""Measure, correct and protect a Hugging Face Trainer run with one callback."""

from importlib import import_module
from typing import TYPE_CHECKING

from observatory.core.errors import (
    CheckpointError,
    NonFiniteError,
    ObservatoryError,
    PlacementError,
    RecordError,
    SettingsError,
)
from observatory.core.version import VERSION as __version__

if TYPE_CHECKING:
    from observatory.autoload import install, uninstall
    from observatory.integrations.diffusers.watching import unwatch, watch
    from observatory.integrations.transformers.callbacks import (
        GcCallback,
        MemoryGuardCallback,
        ObservatoryCallback,
        StepAccountingCallback,
        TelemetryCallback,
        UpdateGuardCallback,
    )
    from observatory.report.page import show

__all__ = [
    "CheckpointError",
    "GcCallback",
    "MemoryGuardCallback",
    "NonFiniteError",
    "ObservatoryCallback",
    "ObservatoryError",
    "PlacementError",
    "RecordError",
    "SettingsError",
    "StepAccountingCallback",
    "TelemetryCallback",
    "UpdateGuardCallback",
    "__version__",
    "install",
    "show",
    "uninstall",
    "unwatch",
    "watch",
]
_HOMES = {
    "install": "autoload",
    "uninstall": "autoload",
    "watch": "integrations.diffusers.watching",
    "unwatch": "integrations.diffusers.watching",
    "show": "report.page",
}


def __getattr__(name: str) -> object:
    # The callbacks import torch, which reading a record must not need.
    if name in __all__:
        return getattr(import_module(f"observatory.{_HOMES.get(name, 'integrations.transformers.callbacks')}"), name)
    raise AttributeError(f"module 'observatory' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
