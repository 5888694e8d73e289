"""Which exporters the settings ask for. A client library is imported only when its exporter is opened."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from observatory.core.events import RunInfo
from observatory.core.settings import Settings
from observatory.detectors.measurements import Measurements
from observatory.detectors.totals import RankTotals
from observatory.sinks.base import Detached, Exporter, OnFailure
from observatory.sinks.batched import Batched
from observatory.sinks.otlp_settings import SIGNALS, endpoint, wants_otlp

Opener = Callable[[OnFailure], Exporter]
SPANS, METRICS, WEBHOOK = "OpenTelemetry spans", "OpenTelemetry metrics", "the webhook"


def exporters(info: RunInfo, settings: Settings, trainer_uses_wandb: bool) -> dict[str, Opener]:
    """Keyed by the name that a finding gives them."""
    wanted: dict[str, Opener] = {}
    metrics = partial(_measurements, info, settings)
    if settings.prometheus_port:
        host, port = settings.prometheus_host, settings.prometheus_port + info.local_rank
        wanted[f"the Prometheus endpoint on {host}:{port}"] = lambda _: _load("prometheus").endpoint(
            info, metrics(), host, port
        )
    if path := settings.prometheus_textfile:
        wanted["the Prometheus text file"] = lambda failed: _load("prometheus").textfile(info, metrics(), path, failed)
    if url := settings.pushgateway_url:
        wanted["the Pushgateway"] = lambda failed: _load("prometheus").pushgateway(info, metrics(), url, failed)
    if is_detailed(info, settings) and (settings.tracer_provider or wants_otlp("TRACES")):
        wanted[SPANS] = lambda failed: _spans(info, settings, failed)
    if settings.meter_provider or wants_otlp("METRICS"):
        wanted[METRICS] = lambda failed: _metrics(info, settings, failed)
    if info.rank == 0 and (trainer_uses_wandb if settings.wandb is None else settings.wandb):
        wanted["wandb"] = lambda failed: _load("wandb").WandbSink(failed, required=bool(settings.wandb))
    return wanted


def webhook(url: str, totals: RankTotals, claim: Callable[[str], bool]) -> dict[str, Opener]:
    return {WEBHOOK: lambda failed: _load("webhook").WebhookSink(url, totals, claim, failed)}


def addresses(settings: Settings) -> tuple[object, ...]:
    """All that tells where the exporters send."""
    given = settings.pushgateway_url, settings.webhook_url, settings.prometheus_textfile, id(settings.tracer_provider)
    return *given, *map(endpoint, SIGNALS)


def is_detailed(info: RunInfo, settings: Settings) -> bool:
    return info.rank % settings.rank_stride == 0


def destination(exporter: str) -> str:
    """Spans and metrics go to one collector, and its failure is one finding."""
    return "OpenTelemetry" if exporter in (SPANS, METRICS) else exporter


def _measurements(info: RunInfo, settings: Settings) -> Measurements:
    return Measurements(core_only=not is_detailed(info, settings))


def _spans(info: RunInfo, settings: Settings, failed: OnFailure) -> Exporter:
    owned = settings.tracer_provider is None
    if not owned:
        return Detached(_load("otel_spans").OtelSpanSink(info, settings.tracer_provider, owned), failed)
    provider, unsent = _load("otlp").tracer_provider(info, failed)
    return Batched(_load("otel_spans").OtelSpanSink(info, provider, owned), unsent)


def _metrics(info: RunInfo, settings: Settings, failed: OnFailure) -> Exporter:
    owned = settings.meter_provider is None
    provider = _load("otlp").meter_provider(info, failed) if owned else settings.meter_provider
    sink: Exporter = _load("otel_metrics").OtelMetricSink(info, provider, owned, _measurements(info, settings))
    return Batched(sink) if owned else sink


def _load(module: str) -> Any:
    return import_module(f"observatory.sinks.{module}")
