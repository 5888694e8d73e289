"""Providers of our own that export over OTLP. The global providers are never set."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any

from opentelemetry.sdk.metrics import (
    AlwaysOffExemplarFilter,
    AlwaysOnExemplarFilter,
    MeterProvider,
    TraceBasedExemplarFilter,
)
from opentelemetry.sdk.metrics.export import MetricExportResult, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult

from observatory.compat.opentelemetry import keep_jitter_apart, without_grpc_fork_handlers, without_sdk_fork_handlers
from observatory.core.errors import BadValue, OwnError
from observatory.core.events import RunInfo
from observatory.core.findings import FirstTime
from observatory.core.patching import Call
from observatory.core.privacy import describe, quoted
from observatory.sinks import otlp_logs, otlp_settings
from observatory.sinks.base import OnFailure
from observatory.sinks.otlp_settings import Signal

logger = logging.getLogger("observatory")

_QUEUE_LENGTH, _BATCH_LENGTH = 2048, 512
_A_YEAR_IN_MS = 365 * 86_400_000
_EXEMPLAR_FILTERS: dict[str, Call] = {
    "trace_based": TraceBasedExemplarFilter,
    "always_on": AlwaysOnExemplarFilter,
    "always_off": AlwaysOffExemplarFilter,
}
_is_new_complaint = FirstTime()


class _CountingProcessor(BatchSpanProcessor):
    """The SDK drops spans from a full queue without a count, so we drop them just before it would."""

    def __init__(self, exporter: Any, on_failure: OnFailure) -> None:
        self._room, self._on_failure = otlp_settings.count("OTEL_BSP_MAX_QUEUE_SIZE", _QUEUE_LENGTH), on_failure
        self._given = self._taken = self._settled = 0
        export = exporter.export

        def counting(spans: Any) -> Any:
            self._taken += len(spans)
            try:
                return export(spans)
            finally:
                self._settled += len(spans)

        exporter.export = counting
        batch = otlp_settings.count("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", _BATCH_LENGTH)
        super().__init__(exporter, self._room, max_export_batch_size=min(batch, self._room))

    def unsent(self) -> int:
        """Those that have been neither delivered nor counted as lost."""
        return self._given - self._settled

    def on_end(self, span: Any) -> None:
        if self._given - self._taken >= self._room:
            self._on_failure("its queue of spans is full", 1)
        elif span.context.trace_flags.sampled:
            self._given += 1
            super().on_end(span)


@contextmanager
def _reading_variables() -> Iterator[None]:
    """The SDK quotes the values that it ignores. Its complaints are logged without them."""
    otlp_logs.cover_loggers()
    with otlp_logs.captured() as complaints:
        yield
    otlp_logs.cover_loggers()
    for text in filter(_is_new_complaint, map(otlp_logs.without_values, complaints)):
        logger.warning("Observatory: OpenTelemetry passed over a part of an OTEL_* variable: %s", text)


@_reading_variables()
@without_sdk_fork_handlers()
def tracer_provider(info: RunInfo, on_failure: OnFailure) -> tuple[TracerProvider, Callable[[], int]]:
    """With the count of its unsent spans."""
    provider = TracerProvider(resource=_resource(info), shutdown_on_exit=False)
    provider.add_span_processor(processor := _CountingProcessor(_exporter("TRACES", on_failure), on_failure))
    return provider, processor.unsent


@_reading_variables()
@without_sdk_fork_handlers()
def meter_provider(info: RunInfo, on_failure: OnFailure) -> MeterProvider:
    if not (exemplars := _EXEMPLAR_FILTERS.get(asked := otlp_settings.exemplar_filter())):
        raise BadValue(f"OTEL_METRICS_EXEMPLAR_FILTER={quoted(asked)} is none of {', '.join(_EXEMPLAR_FILTERS)}")
    exporter = _exporter("METRICS", on_failure)
    # With an endless interval the SDK would not export at the end either.
    interval = _A_YEAR_IN_MS if otlp_settings.wants_no_periodic_export() else None
    reader = PeriodicExportingMetricReader(exporter, interval)
    return MeterProvider([reader], _resource(info), exemplars(), shutdown_on_exit=False)


def _resource(info: RunInfo) -> Resource:
    ours: dict[str, Any] = {
        "service.name": "observatory",
        "service.instance.id": f"{info.id}-{info.rank}",
        "process.pid": os.getpid(),
    }
    return Resource.create(ours).merge(OTELResourceDetector().detect())  # the user's variables win


def _exporter(signal: Signal, on_failure: OnFailure) -> Any:
    otlp_settings.check_exporters(signal)
    otlp_settings.check_headers(signal)
    protocol = otlp_settings.protocol(signal)
    transport = {"grpc": "grpc", "http/protobuf": "http", "http": "http"}.get(protocol)
    if transport is None:
        raise BadValue(f"OTEL_EXPORTER_OTLP_PROTOCOL={quoted(protocol)} is neither http/protobuf nor grpc")
    module, name = ("trace", "OTLPSpanExporter") if signal == "TRACES" else ("metric", "OTLPMetricExporter")
    package = f"opentelemetry.exporter.otlp.proto.{transport}"
    try:
        kind = getattr(import_module(f"{package}.{module}_exporter"), name)
    except ImportError as error:
        raise OwnError(describe(error) + "; OTLP over gRPC needs the extra `grpc`" * (transport == "grpc")) from None
    otlp_logs.cover_loggers()
    with without_grpc_fork_handlers() if transport == "grpc" else nullcontext():
        exporter = kind(endpoint=otlp_settings.endpoint(signal))  # the SDK would keep white space and quotes
    for name in (f"{package}.{module}_exporter", f"{package}.exporter", "opentelemetry.exporter.otlp.common.http"):
        keep_jitter_apart(name)
    refusal = SpanExportResult.FAILURE if signal == "TRACES" else MetricExportResult.FAILURE
    exporter.export = _reporting(exporter.export, refusal, on_failure)
    return exporter


def _reporting(export: Call, refusal: object, on_failure: OnFailure) -> Call:
    def reporting(*args: Any, **kwargs: Any) -> Any:
        with otlp_logs.captured() as complaints:
            try:
                result, cause = export(*args, **kwargs), otlp_logs.cause_in(complaints)
            except Exception as error:  # the SDK would log its traceback
                result, cause = refusal, describe(error)
        if result is refusal:
            # Metrics are cumulative, so the next export makes up for them.
            lost = len(args[0]) if isinstance(args[0], Sequence) else 0
            on_failure(cause or "the collector did not take the data", lost)
        return result

    return reporting
