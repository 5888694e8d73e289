"""Providers of our own that export over OTLP. The global providers are never set."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import Any

from opentelemetry.sdk.metrics import (
    AlwaysOffExemplarFilter,
    AlwaysOnExemplarFilter,
    MeterProvider,
    TraceBasedExemplarFilter,
)
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from observatory.core.events import RunInfo
from observatory.core.patching import Call
from observatory.sinks import otlp_settings
from observatory.sinks.base import OnFailure
from observatory.sinks.otel_histograms import Histograms
from observatory.sinks.otel_isolation import keep_jitter_apart, without_grpc_fork_handlers, without_sdk_fork_handlers
from observatory.sinks.otlp_rejections import report_rejections
from observatory.sinks.otlp_settings import Signal

_QUEUE_LENGTH, _BATCH_LENGTH = 2048, 512
_A_YEAR_IN_MS = 365 * 86_400_000
_EXEMPLAR_FILTERS: dict[str, Call] = {
    "trace_based": TraceBasedExemplarFilter,
    "always_on": AlwaysOnExemplarFilter,
    "always_off": AlwaysOffExemplarFilter,
}


class _Complaints(logging.Filter, threading.local):
    """Takes the exporter's warnings about our exports out of the log: they would repeat every few seconds."""

    listening = False
    last = ""

    def filter(self, record: logging.LogRecord) -> bool:
        if not self.listening or record.levelno < logging.WARNING:
            return True
        self.last = record.getMessage()
        return False


_complaints = _Complaints()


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


@without_sdk_fork_handlers()
def tracer_provider(info: RunInfo, on_failure: OnFailure) -> tuple[TracerProvider, Callable[[], int]]:
    """With the count of its unsent spans."""
    provider = TracerProvider(resource=_resource(info), shutdown_on_exit=False)
    provider.add_span_processor(processor := _CountingProcessor(_exporter("TRACES", on_failure), on_failure))
    return provider, processor.unsent


@without_sdk_fork_handlers()
def meter_provider(info: RunInfo, on_failure: OnFailure) -> tuple[MeterProvider, Histograms | None]:
    if not (exemplars := _EXEMPLAR_FILTERS.get(asked := otlp_settings.exemplar_filter())):
        raise ValueError(f"OTEL_METRICS_EXEMPLAR_FILTER={asked!r} is none of {', '.join(_EXEMPLAR_FILTERS)}")
    exporter = _exporter("METRICS", on_failure)
    histograms = Histograms(info) if otlp_settings.wants_plain_histograms() else None
    if histograms:
        export = exporter.export
        exporter.export = lambda data, *args, **kwargs: export(histograms.added_to(data), *args, **kwargs)
    # With an endless interval the SDK would not export at the end either.
    interval = _A_YEAR_IN_MS if otlp_settings.wants_no_periodic_export() else None
    reader = PeriodicExportingMetricReader(exporter, interval)
    return MeterProvider([reader], _resource(info), exemplars(), shutdown_on_exit=False), histograms


def _resource(info: RunInfo) -> Resource:
    ours: dict[str, Any] = {
        "service.name": "observatory",
        "service.instance.id": f"{info.id}-{info.rank}",
        "process.pid": os.getpid(),
    }
    return Resource.create(ours).merge(OTELResourceDetector().detect())  # the user's variables win


def _exporter(signal: Signal, on_failure: OnFailure) -> Any:
    otlp_settings.check_exporters(signal)
    protocol = otlp_settings.protocol(signal)
    transport = {"grpc": "grpc", "http/protobuf": "http", "http": "http"}.get(protocol)
    if transport is None:
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL={protocol!r} is neither http/protobuf nor grpc")
    module, name = ("trace", "OTLPSpanExporter") if signal == "TRACES" else ("metric", "OTLPMetricExporter")
    package = f"opentelemetry.exporter.otlp.proto.{transport}"
    try:
        kind = getattr(import_module(f"{package}.{module}_exporter"), name)
        with without_grpc_fork_handlers() if transport == "grpc" else nullcontext():
            exporter = kind(endpoint=otlp_settings.endpoint(signal))  # the SDK would keep white space and quotes
    except ImportError as error:
        raise ImportError(f"{error}; OTLP over gRPC needs the extra `grpc`" if transport == "grpc" else error) from None
    for name in (f"{package}.{module}_exporter", f"{package}.exporter", "opentelemetry.exporter.otlp.common.http"):
        logging.getLogger(name).addFilter(_complaints)
        keep_jitter_apart(name)
    report_rejections(exporter, signal, on_failure)
    exporter.export = _reporting(exporter.export, on_failure)
    return exporter


def _reporting(export: Call, on_failure: OnFailure) -> Call:
    def reporting(*args: Any, **kwargs: Any) -> Any:
        _complaints.listening, _complaints.last = True, "the collector refused the data"
        try:
            result = export(*args, **kwargs)
        finally:
            _complaints.listening = False
        if result.name != "SUCCESS":
            # Metrics are cumulative, so the next export makes up for them.
            on_failure(_complaints.last, len(args[0]) if isinstance(args[0], Sequence) else 0)
        return result

    return reporting
