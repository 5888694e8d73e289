"""Measure, correct and protect a Hugging Face Trainer run with one callback."""

from importlib import import_module
from typing import TYPE_CHECKING

from observatory.core.errors import (
    CheckpointError,
    NonFiniteError,
    ObservatoryError,
    RecordError,
    SettingsError,
)
from observatory.core.version import VERSION as __version__

if TYPE_CHECKING:
    from observatory.trainer.callbacks import (
        GcCallback,
        MemoryGuardCallback,
        ObservatoryCallback,
        StepAccountingCallback,
        TelemetryCallback,
        UpdateGuardCallback,
    )

__all__ = [
    "CheckpointError",
    "GcCallback",
    "MemoryGuardCallback",
    "NonFiniteError",
    "ObservatoryCallback",
    "ObservatoryError",
    "RecordError",
    "SettingsError",
    "StepAccountingCallback",
    "TelemetryCallback",
    "UpdateGuardCallback",
    "__version__",
]


def __getattr__(name: str) -> object:
    # The callbacks import torch, which reading a record must not need.
    if name in __all__:
        return getattr(import_module("observatory.trainer.callbacks"), name)
    raise AttributeError(f"module 'observatory' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
