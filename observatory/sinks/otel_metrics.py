"""The metric catalog as OpenTelemetry instruments."""

from collections.abc import Callable, Sequence
from typing import Any

from observatory.core.events import Event, RunInfo
from observatory.core.metrics import BUCKETS, Metric, Point
from observatory.core.version import VERSION


class OtelMetricSink:
    def __init__(self, info: RunInfo, provider: Any, owned: bool) -> None:
        self._provider, self._owned = provider, owned
        self._meter = provider.get_meter("observatory", VERSION)
        self._common = {"run": info.name, "rank": str(info.rank)}
        self._recorders: dict[Metric, Callable[[float, dict[str, str]], None]] = {}

    def write(self, events: Sequence[Event], points: Sequence[Point]) -> None:
        for metric, labels, value in points:
            if metric not in self._recorders:
                self._recorders[metric] = self._recorder(metric)
            self._recorders[metric](value, self._common | dict(zip(metric.labels, labels, strict=True)))

    def close(self) -> None:
        if self._owned:
            self._provider.shutdown()

    def _recorder(self, metric: Metric) -> Any:
        described = (metric.name, metric.unit, metric.help)
        if metric.type == "counter":
            return self._meter.create_counter(*described).add
        if metric.type == "histogram":
            return self._meter.create_histogram(*described, explicit_bucket_boundaries_advisory=BUCKETS).record
        return self._meter.create_gauge(*described).set
