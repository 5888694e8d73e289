"""What the standard OTEL_* variables ask for. Reading them needs no OpenTelemetry."""

import os
import re
from importlib import metadata
from typing import Literal
from urllib.parse import unquote

from observatory.core.errors import BadValue
from observatory.core.parsing import unquoted
from observatory.core.privacy import quoted

Signal = Literal["TRACES", "METRICS"]
SIGNALS: tuple[Signal, ...] = ("TRACES", "METRICS")
_OTHER_STANDARD_EXPORTERS = ("none", "console", "logging", "zipkin", "jaeger", "prometheus")


def wants_otlp(signal: Signal) -> bool:
    """Also where the exporter is misspelt, so that `check_exporters` gets to name it."""
    if _variable("OTEL_SDK_DISABLED") == "true":
        return False
    if names := _exporters(signal):
        return any(name.startswith("otlp") or not _is_an_exporter(signal, name) for name in names)
    return bool(_otlp_variable(signal, "ENDPOINT"))


def check_exporters(signal: Signal) -> None:
    if (names := _exporters(signal)) and not any(name.startswith("otlp") for name in names):
        raise BadValue(f"OTEL_{signal}_EXPORTER={quoted(','.join(names))} names an unknown exporter; ours is otlp")


def check_headers(signal: Signal) -> None:
    """No request can carry such a header, and the client would quote it. gRPC does so past Python's logging."""
    own = f"OTEL_EXPORTER_OTLP_{signal}_HEADERS"
    variable = own if _as_typed(own) else "OTEL_EXPORTER_OTLP_HEADERS"
    for name, value in re.findall(r"([^,=]*)=([^,]*)", _as_typed(variable)):
        if re.search(r"[\r\n]", unquote(value).strip()):
            raise BadValue(f"a header in {variable} has a line break in its value")
        if protocol(signal) == "grpc" and not re.fullmatch(r"[\w.-]+", unquote(name).strip(), re.ASCII):
            raise BadValue(f"a header in {variable} has a name that gRPC refuses; write name=value")


def exemplar_filter() -> str:
    return _variable("OTEL_METRICS_EXEMPLAR_FILTER") or "trace_based"


def wants_no_periodic_export() -> bool:
    return _variable("OTEL_METRIC_EXPORT_INTERVAL") in ("inf", "infinity")


def count(name: str, default: int) -> int:
    return int(asked) if (asked := _variable(name)).isdecimal() else default


def protocol(signal: Signal) -> str:
    by_exporter = "grpc" if "otlp_proto_grpc" in _variable(f"OTEL_{signal}_EXPORTER") else "http/protobuf"
    return _otlp_variable(signal, "PROTOCOL") or by_exporter


def endpoint(signal: Signal) -> str:
    """Where the SDK's exporter will send."""
    own, common = (_as_typed(f"OTEL_EXPORTER_OTLP_{part}ENDPOINT") for part in (f"{signal}_", ""))
    if protocol(signal) == "grpc":
        return own or common or "http://localhost:4317"
    address = own or f"{(common or 'localhost:4318').rstrip('/')}/v1/{signal.lower()}"
    return address if "://" in address else f"http://{address}"


def _exporters(signal: Signal) -> list[str]:
    return _variable(f"OTEL_{signal}_EXPORTER").replace(",", " ").split()


def _is_an_exporter(signal: Signal, name: str) -> bool:
    """A vendor's is known by its entry point."""
    group = f"opentelemetry_{signal.lower()}_exporter"
    return name in _OTHER_STANDARD_EXPORTERS or bool(metadata.entry_points(group=group, name=name))


def _otlp_variable(signal: Signal, name: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_{signal}_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")


def _variable(name: str) -> str:
    return _as_typed(name).lower()


def _as_typed(name: str) -> str:
    return unquoted(os.environ.get(name, "")).strip()
