"""Prometheus: an endpoint, a Pushgateway or a text file, each with a private registry."""

import contextlib
import hashlib
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import prometheus_client as client
from prometheus_client.exposition import basic_auth_handler
from prometheus_client.registry import Collector

from observatory.core.events import Event, RunInfo
from observatory.core.metrics import BUCKETS, CATALOG, COMMON_LABELS, Metric, Point
from observatory.detectors.measurements import Measurements
from observatory.sinks.base import OnFailure, Sender
from observatory.sinks.scrape_limits import limit_connections, sleep_between_scrapes

_SEND_EVERY = 5.0
_STALE_AFTER = 3600.0
_RUNS_KEPT = 8
_DESTINATIONS_KEPT = 64


class _Series(Collector):
    """The series of one destination. They outlive a run, for its last scrape and for the evaluate() after it."""

    def __init__(self) -> None:
        self._families = {metric: _family(metric) for metric in CATALOG}
        self._runs: dict[tuple[str, str], dict[tuple[Metric, tuple[str, ...]], Callable[..., None]]] = {}
        self._live: dict[str, tuple[str, str]] = {}  # the labels of each open run, by its id
        self._lock = threading.Lock()
        self.registry = client.CollectorRegistry(auto_describe=False)
        self.registry.register(self)

    def begin(self, info: RunInfo) -> None:
        run = _labels(info)
        with self._lock:
            if info.kind == "train" and run in self._runs and run not in self._live.values():
                self._forget(run)
            self._live[info.id] = run
            if run not in self._runs and len(self._runs) >= _RUNS_KEPT:
                self._forget(next(iter(self._runs)))

    def end(self, info: RunInfo) -> None:
        with self._lock:
            self._live.pop(info.id, None)

    def update(self, info: RunInfo, points: Sequence[Point]) -> None:
        run = _labels(info)
        with self._lock:
            updaters = self._runs[run] = self._runs.pop(run, {})
            for metric, labels, value, trace_id in points:
                if (metric, labels) not in updaters:
                    child = self._families[metric].labels(*run, *map(_valid, labels))
                    method = {"counter": "inc", "gauge": "set", "histogram": "observe"}[metric.type]
                    updaters[metric, labels] = getattr(child, method)
                if trace_id is None:
                    updaters[metric, labels](value)
                else:
                    updaters[metric, labels](value, {"trace_id": f"{trace_id:032x}"})

    def collect(self) -> Iterator[client.Metric]:
        for family in self._families.values():
            for collected in family.collect():
                collected.samples = [sample for sample in collected.samples if not sample.name.endswith("_created")]
                if collected.samples:
                    yield collected

    def _forget(self, run: tuple[str, str]) -> None:
        for metric, labels in self._runs.pop(run):
            self._families[metric].remove(*run, *map(_valid, labels))


_destinations: dict[object, _Series] = {}
_endpoints: dict[tuple[str, int], tuple[Any, _Series]] = {}
_opening = threading.Lock()


class PrometheusSink:
    def __init__(
        self, info: RunInfo, measurements: Measurements, series: _Series, sender: Sender | None = None
    ) -> None:
        self._info, self._measurements, self._series, self._sender = info, measurements, series, sender
        series.begin(info)

    def write(self, events: Sequence[Event]) -> None:
        self._series.update(self._info, self._measurements.points(events))

    def close(self) -> None:
        self._series.end(self._info)
        if self._sender:
            self._sender.close()

    def send_again(self) -> None:
        if self._sender:
            self._sender.send()


def endpoint(info: RunInfo, measurements: Measurements, host: str, port: int) -> PrometheusSink:
    """The endpoint stays up until the process ends, and later runs share it."""
    with _opening:
        if (host, port) not in _endpoints:
            series = _Series()
            server, _ = client.start_http_server(port, host, series.registry)
            limit_connections(server)
            sleep_between_scrapes(server)
            _endpoints[host, port] = server, series
    return PrometheusSink(info, measurements, _endpoints[host, port][1])


def textfile(info: RunInfo, measurements: Measurements, path: Path, on_failure: OnFailure) -> PrometheusSink:
    if path.is_dir() or not (path.suffix == ".prom" or path.exists()):
        if info.local_rank == 0:
            _remove_stale_files(path)
        path = path / _file_name(info)
    elif info.world_size > 1:
        path = path.with_stem(f"{path.stem}-rank{info.rank}")
    series = _series_of(path)

    def send() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        client.write_to_textfile(str(path), series.registry)

    return PrometheusSink(info, measurements, series, Sender(send, _SEND_EVERY, on_failure))


def pushgateway(info: RunInfo, measurements: Measurements, url: str, on_failure: OnFailure) -> PrometheusSink:
    run = _labels(info)
    series, parts = _series_of((url, run)), urlsplit(url)
    address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    username = unquote(parts.username) if parts.username else None
    handler = partial(basic_auth_handler, username=username, password=unquote(parts.password or ""))
    group = dict(zip(COMMON_LABELS, run, strict=True))
    send = partial(client.push_to_gateway, address, "observatory", series.registry, group, timeout=10, handler=handler)
    return PrometheusSink(
        info, measurements, series, Sender(send, _SEND_EVERY, on_failure, insists=info.kind == "train")
    )


def _file_name(info: RunInfo) -> str:
    """One file for each set of labels: jobs keep their own, and node_exporter never meets a series twice."""
    name, rank = _labels(info)
    readable, digest = re.sub(r"[^A-Za-z0-9]+", "_", name)[:40], hashlib.sha256(name.encode()).hexdigest()[:8]
    return f"observatory-{readable}-{digest}-rank{rank}.prom"


def _remove_stale_files(folder: Path) -> None:
    """A live run writes its file every few seconds."""
    with contextlib.suppress(OSError):
        for file in folder.glob(f"observatory-*-{'[0-9a-f]' * 8}-rank*.prom"):
            with contextlib.suppress(OSError):  # another user's, or another job was quicker
                if time.time() - file.stat().st_mtime > _STALE_AFTER:
                    file.unlink()


def _series_of(destination: object) -> _Series:
    with _opening:
        series = _destinations.pop(destination) if destination in _destinations else _Series()
        _destinations[destination] = series
        if len(_destinations) > _DESTINATIONS_KEPT:
            del _destinations[next(iter(_destinations))]
        return series


def _family(metric: Metric) -> Any:
    labels = (*COMMON_LABELS, *metric.labels)
    if metric.type == "histogram":
        return client.Histogram(metric.name, metric.help, labels, registry=None, buckets=BUCKETS)
    kind = client.Counter if metric.type == "counter" else client.Gauge
    return kind(metric.name, metric.help, labels, registry=None)


def _labels(info: RunInfo) -> tuple[str, str]:
    return _valid(info.name), str(info.rank)


def _valid(label: str) -> str:
    return label.encode(errors="replace").decode()


def _close_inherited_listeners() -> None:
    """A forked DataLoader worker would otherwise keep the port taken after its parent has gone."""
    global _opening
    _opening = threading.Lock()
    for server, _ in _endpoints.values():
        with contextlib.suppress(OSError):
            socket.close(server.socket.detach())
    _endpoints.clear()
    _destinations.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_listeners)
