"""The numbers of an interval other than its times: its loss, samples, tokens and so on."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from observatory.core.events import DeviceMemory, Interval, Segment
from observatory.probes.scalars import Scalars

W = TypeVar("W", bound="IntervalStats")
VALUE = "value:"  # before the name of a further loss. Several of one name are averaged.
_METRIC, _LOGGED = "metric:", "logged:"
_COUNTS = ("samples", "tokens")


class IntervalStats(Scalars):
    """The training thread adds to it. After the timeline is cut, the background thread calls `fill`."""

    _latest = ("learning_rate", _METRIC, _LOGGED)  # a step may update twice, and an evaluation report twice
    kind = "between"
    step = 0
    loss_terms = 0  # if its loss is their mean, and not their sum
    epochs: float | None = None
    spans: dict[str, float] | None = None
    span_segments: Sequence[Segment] = ()
    memory: DeviceMemory | None = None
    peak_seconds_per_token: float | None = None  # how long a token would take at the device's peak

    def named(self: W, kind: str, step: int, memory: DeviceMemory | None = None) -> W:
        self.kind, self.step, self.memory = kind, step, memory
        return self

    def add_value(self, name: str, value: object) -> None:
        self.add(VALUE + name, value)
        self.add(f"count:{VALUE}{name}", 1)

    def log(self, name: str, value: object) -> None:
        self.add(_LOGGED + name, value)

    def set_metric(self, name: str, value: object) -> None:
        self.add(_METRIC + name, value)

    def fill(self, interval: Interval, arrived: bool) -> None:
        sums = self.sums(arrived)
        interval.epochs, interval.memory = self.epochs, self.memory
        if self.spans:
            interval.spans, interval.span_segments = self.spans, self.span_segments
        interval.loss, interval.grad_norm = sums.pop("loss", None), sums.pop("grad_norm", None)
        if interval.loss is not None and self.loss_terms:
            interval.loss /= self.loss_terms
        interval.learning_rate = sums.pop("learning_rate", None)
        interval.skipped = skipped = bool(sums.pop("skipped", 0))
        if (positions := sums.pop("positions", 0)) > sums.get("tokens", math.inf):
            interval.padding = 0 if skipped else round(positions - sums["tokens"])
        for name, total in sums.items():
            if name in _COUNTS:
                setattr(interval, name, 0 if skipped else round(total))
            elif name.startswith(VALUE):
                interval.values[name.removeprefix(VALUE)] = total / sums[f"count:{name}"]
            elif name.startswith(_METRIC):
                interval.values[name.removeprefix(_METRIC)] = float(total)
            elif name.startswith(_LOGGED):
                interval.logged[name.removeprefix(_LOGGED)] = float(total)
        if self.peak_seconds_per_token and interval.tokens and interval.duration:
            interval.mfu = interval.tokens * self.peak_seconds_per_token / interval.duration


class LongIntervalStats(IntervalStats):
    """An evaluation has more batches than there are pinned slots, so its counts are summed on the device."""

    def __init__(self, device: torch.device | None) -> None:
        super().__init__(device)
        self._totals: dict[str, torch.Tensor] = {}

    def add(self, name: str, value: Any) -> None:
        if name in _COUNTS and type(value) is torch.Tensor and not value.is_cpu:
            self._totals[name] = value.long() + self._totals.get(name, 0)
        else:
            super().add(name, value)

    def send_totals(self) -> None:
        while self._totals:
            super().add(*self._totals.popitem())
