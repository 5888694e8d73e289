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
from observatory.core.events import Event, Interval, Move, PipelineCall, Placement, Plan, Reading, RunEnd, RunInfo
from observatory.core.findings import Finding
from observatory.core.keywords import SettingsKeywords
from observatory.core.logbook import log, span
from observatory.core.protocols import Detector, Sink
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
    from observatory.report.runs import load

__all__ = [
    "CheckpointError",
    "Detector",
    "Event",
    "Finding",
    "GcCallback",
    "Interval",
    "MemoryGuardCallback",
    "Move",
    "NonFiniteError",
    "ObservatoryCallback",
    "ObservatoryError",
    "PipelineCall",
    "Placement",
    "PlacementError",
    "Plan",
    "Reading",
    "RecordError",
    "RunEnd",
    "RunInfo",
    "SettingsError",
    "SettingsKeywords",
    "Sink",
    "StepAccountingCallback",
    "TelemetryCallback",
    "UpdateGuardCallback",
    "__version__",
    "install",
    "load",
    "log",
    "show",
    "span",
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
    "load": "report.runs",
}


def __getattr__(name: str) -> object:
    # The callbacks import torch, which reading a record must not need.
    if name in __all__:
        return getattr(import_module(f"observatory.{_HOMES.get(name, 'integrations.transformers.callbacks')}"), name)
    raise AttributeError(f"module 'observatory' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
