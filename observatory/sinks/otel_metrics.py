"""The metric catalog as OpenTelemetry instruments."""

from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from observatory.compat.opentelemetry import keep_exemplars_apart
from observatory.core.events import Event, RunInfo
from observatory.core.metrics import BUCKETS, COMMON_LABELS, Metric
from observatory.core.version import VERSION
from observatory.detectors.measurements import Measurements
from observatory.sinks.otel_spans import root_span_id

_NO_TRACE = Context()


def _root_of(trace_id: int) -> Context:
    """Recorded in this context, an observation gets the trace as its exemplar."""
    root = trace.SpanContext(trace_id, root_span_id(trace_id), False, trace.TraceFlags(trace.TraceFlags.SAMPLED))
    return trace.set_span_in_context(trace.NonRecordingSpan(root), _NO_TRACE)


class OtelMetricSink:
    def __init__(self, info: RunInfo, provider: Any, owned: bool, measurements: Measurements) -> None:
        self._provider, self._owned, self._measurements = provider, owned, measurements
        self._meter = provider.get_meter("observatory", VERSION)
        self._common = dict(zip(COMMON_LABELS, (info.name, str(info.rank)), strict=True))
        self._recorders: dict[Metric, Callable[[float, dict[str, str], Context], None]] = {}

    def write(self, events: Sequence[Event]) -> None:
        keep_exemplars_apart()  # only threads of ours come here
        for metric, labels, value, trace_id in self._measurements.points(events):
            if metric not in self._recorders:
                self._recorders[metric] = self._recorder(metric)
            attributes = self._common | dict(zip(metric.labels, labels, strict=True))
            self._recorders[metric](value, attributes, _NO_TRACE if trace_id is None else _root_of(trace_id))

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
