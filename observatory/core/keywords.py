"""The settings as typed keywords, for editors, type checkers and `help()`."""

import inspect
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, TypedDict, TypeVar

from observatory.core.events import Event
from observatory.core.findings import Finding
from observatory.core.protocols import Detector, Findings, Sink
from observatory.core.settings import OPTIONS

F = TypeVar("F", bound=Callable[..., Any])
OnFinding = Callable[[Finding], object]
DetectorLike = Detector | Callable[[Event], Findings]
SinkLike = Sink | Callable[[Sequence[Event]], object]


class SettingsKeywords(TypedDict, total=False):
    """The keywords of every callback, `watch()` and `install()`. None means that a setting is not given.

    Sizes, times and shares may be text, as in their `OBSERVATORY_*` variables: `"8GiB"`, `"2 min"`, `"85%"`.

    Example:
        ```python
        settings: SettingsKeywords = {"mode": "watch", "prometheus_port": 9400}
        callback = ObservatoryCallback(**settings)
        ```
    """

    mode: Literal["fix", "watch"] | None
    disable: str | Collection[str] | None
    exact: bool | None
    vae_tiling: bool | None
    max_slowdown: float | str | None
    max_skips: int | None
    save_on_signal: str | int | Collection[str | int] | None
    pressure_threshold: float | str | None
    host_memory_limit: int | str | None
    dir: str | os.PathLike[str] | None
    run_name: str | None
    summary: bool | None
    sample_interval: float | str | None
    stall_after: float | str | None
    peak_flops: float | str | None
    prometheus_port: int | None
    prometheus_host: str | None
    prometheus_textfile: str | os.PathLike[str] | None
    pushgateway_url: str | None
    webhook_url: str | None
    traces_per_second: float | None
    rank_stride: int | None
    wandb: bool | None
    tracer_provider: Any
    meter_provider: Any
    on_finding: OnFinding | Sequence[OnFinding] | None
    detectors: DetectorLike | Sequence[DetectorLike] | None
    sinks: SinkLike | Sequence[SinkLike] | None


def takes_settings(function: F) -> F:
    """Spells out `**settings` for `inspect.signature`, `help()` and a notebook's completion."""
    signature = inspect.signature(function)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=OPTIONS[name].default, annotation=annotation)
        for name, annotation in SettingsKeywords.__annotations__.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=own + keywords)
    return function
