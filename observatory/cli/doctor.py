"""`observatory doctor`: versions, devices, limits, exporters, and the known faults of the installed releases."""

import os
import platform
import queue
import re
import socket
import tempfile
import threading
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

from observatory.cli import faults
from observatory.core.privacy import describe, shown_address
from observatory.core.settings import Settings
from observatory.core.text import printable, size
from observatory.core.version import VERSION
from observatory.probes.host import HostProbe
from observatory.sinks import otlp_settings

_LIBRARIES = ("torch", "transformers", "accelerate", "diffusers", "peft", "wandb", "opentelemetry-sdk")
_WAIT = 3.0


def examine() -> bool:
    """Prints as it goes. Returns whether every configured exporter answered."""
    settings, versions = Settings.load({}), dict(_versions())
    _section("Versions", [f"python {platform.python_version()}", *(f"{n} {v}" for n, v in versions.items())])
    _section("Devices", list(_devices()))
    host = HostProbe(settings.host_memory_limit).read()
    _section("Memory", [f"host: {size(host.used)} of {size(host.limit)} in use; the limit is from {host.source}"])
    answers = {name: _attempt(check) for name, check in _checks(settings)}
    _section("Exporters", [f"{name}: {problem or 'ok'}" for name, problem in answers.items()])
    webhook = "set; it is not tried, since that would post a message" if settings.webhook_url else "not set"
    _section("Alerts", [f"webhook: {webhook}"])
    for title, lines in faults.sections(versions, settings):
        _section(title, lines)
    return not any(answers.values())


def _section(title: str, lines: list[str]) -> None:
    print(title, *(f"  {printable(line)}" for line in lines or ["none"]), sep="\n", flush=True)


def _versions() -> Iterator[tuple[str, str]]:
    yield "observatory", VERSION
    for name in _LIBRARIES:
        try:
            yield name, metadata.version(name)
        except metadata.PackageNotFoundError:
            continue


def _devices() -> Iterator[str]:
    yield f"cpu: {os.cpu_count()} cores"
    try:
        import torch

        accelerator = torch.accelerator.current_accelerator(check_available=True)
        for index in range(torch.accelerator.device_count() if accelerator else 0):
            properties = getattr(torch.get_device_module(accelerator), "get_device_properties", None)
            found = properties and properties(index)
            yield f"{accelerator}:{index}" + (f": {found.name}, {size(found.total_memory)}" if found else "")
    except Exception as error:
        yield f"torch cannot list its devices: {describe(error)}"


def _checks(settings: Settings) -> Iterator[tuple[str, Callable[[], object]]]:
    if folder := settings.dir:
        yield f"record in {folder}", lambda: _writable(folder)
    if port := settings.prometheus_port:
        family = socket.AF_INET6 if ":" in settings.prometheus_host else socket.AF_INET
        address = (settings.prometheus_host, port)
        yield f"Prometheus endpoint on port {port}", lambda: socket.create_server(address, family=family).close()
    if file := settings.prometheus_textfile:
        yield f"Prometheus text file {file}", lambda: _writable(file if file.is_dir() else file.parent)
    if gateway := settings.pushgateway_url:
        yield f"Pushgateway at {shown_address(gateway)}", lambda: _answers(f"{_without_login(gateway)}/-/ready")
    for signal in otlp_settings.SIGNALS:
        if otlp_settings.wants_otlp(signal):
            url = otlp_settings.endpoint(signal)
            yield f"OTLP {signal.lower()} at {shown_address(url)}", partial(_takes_otlp, signal, _without_login(url))
    if settings.wandb:
        yield "wandb installed", lambda: metadata.version("wandb")


def _takes_otlp(signal: otlp_settings.Signal, url: str) -> None:
    otlp_settings.check_exporters(signal)
    otlp_settings.check_headers(signal)
    if otlp_settings.protocol(signal) == "grpc":
        _connects(url)
    else:
        _answers(url, b"")


def _attempt(check: Callable[[], object]) -> str | None:
    """On a thread, since a socket's timeout does not end an answer that trickles."""
    problems: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def run() -> None:
        try:
            check()
            problems.put(None)
        except Exception as error:
            problems.put(f"FAILS, {describe(error)}")

    threading.Thread(target=run, daemon=True).start()
    try:
        return problems.get(timeout=_WAIT + 1)
    except queue.Empty:
        return f"FAILS, no complete answer within {_WAIT + 1:g} s"


def _without_login(url: str) -> str:
    """Also of a malformed address, which is for its check to name."""
    return re.sub(r"(?<=://)[^/]*@", "", url if "://" in url else f"http://{url}").partition("?")[0]


def _writable(folder: Path) -> None:
    tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())).close()


def _connects(url: str) -> None:
    parts = urlsplit(url)
    socket.create_connection((parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)), _WAIT).close()


def _answers(url: str, body: bytes | None = None) -> None:
    """An empty body is an export of nothing. We send no credentials, so being asked for them is an answer."""
    try:
        request = urllib.request.Request(url, body, {"Content-Type": "application/x-protobuf"})
        urllib.request.urlopen(request, timeout=_WAIT).close()
    except urllib.error.HTTPError as error:
        if error.code not in (401, 403):
            raise
