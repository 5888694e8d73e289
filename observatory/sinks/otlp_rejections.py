"""A collector may take a request and reject a part of it. The SDK does not read that answer, so we do."""

from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from observatory.core.text import counted
from observatory.sinks.base import OnFailure
from observatory.sinks.otlp_settings import Signal

_LONGEST_REASON = 200


def report_rejections(exporter: Any, signal: Signal, on_failure: OnFailure) -> None:
    """An exporter that is built in a way that we do not know stays as it is."""

    def read(answer: Any) -> None:
        partial = answer.partial_success
        spans, points = getattr(partial, "rejected_spans", 0), getattr(partial, "rejected_data_points", 0)
        if spans > 0 or points > 0:  # with neither, the message is only advice
            what = counted(spans, "span", "spans") if spans else counted(points, "data point", "data points")
            reason = partial.error_message[:_LONGEST_REASON] or "it gave no reason"
            on_failure(f"the collector rejected {what}: {reason}", spans)

    def read_http(result: Any) -> None:
        kind = ExportTraceServiceResponse if signal == "TRACES" else ExportMetricsServiceResponse
        if getattr(result, "status_code", None) == 200:
            try:
                answer = kind.FromString(result.content() if callable(result.content) else result.content)
            except DecodeError:  # as the `{}` or `OK` of a proxy
                return
            read(answer)

    client = getattr(exporter, "_client", None)
    if hasattr(client, "Export"):
        _overhear(client, "Export", read)
        _overhear(exporter, "_stub", lambda anew: _overhear(anew, "Export", read))  # after a reconnection
    elif hasattr(client, "_submit"):
        _overhear(client, "_submit", read_http)
    else:
        _overhear(exporter, "_export", read_http)


def _overhear(owner: Any, name: str, listen: Callable[[Any], None]) -> None:
    def overheard(*args: Any, **kwargs: Any) -> Any:
        listen(result := call(*args, **kwargs))
        return result

    call: Any = getattr(owner, name, None)
    if call:
        setattr(owner, name, overheard)
