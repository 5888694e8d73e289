"""No credential, and no text of another's exception, reaches any output. The messages still name the cause."""

import logging
import os
import socket
import traceback
from pathlib import Path

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.util.re import parse_env_headers

from observatory import CheckpointError, ObservatoryCallback, SettingsError
from observatory.core.privacy import describe, shown_address
from observatory.core.settings import OPTIONS, Settings
from observatory.guards.weights import WeightGuard
from tests.support import processes
from tests.support.cli import observatory
from tests.support.servers import Collector
from tests.support.toys import Toy, finding, report, rows, trained

pytestmark = pytest.mark.newest_only
SECRET = "hunter2"
ADDRESSES = [
    f"htp://me:{SECRET}@127.0.0.1:1",
    f"http://me:{SECRET}/x@127.0.0.1:1",
    f"http://me:x,y#{SECRET}@127.0.0.1:1",
    f"http://me:{SECRET}@[127.0.0.1",
    f"me:{SECRET}@127.0.0.1:1",
    f"http://127.0.0.1:1/push?token={SECRET}",
]


@pytest.fixture
def outputs(capfd, caplog):
    """All that a run has written so far, with every logger at its most talkative."""
    caplog.set_level(logging.DEBUG)
    return lambda: "".join([*capfd.readouterr(), caplog.text, Path(report()["path"], "rank-0.jsonl").read_text()])


@pytest.fixture
def closed_port():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{closed.getsockname()[1]}"


@pytest.mark.parametrize("variable", ["HEADERS", "TRACES_HEADERS", "METRICS_HEADERS"])
@pytest.mark.parametrize(
    "form", ["Authorization: Bearer {}", "a=Bearer%0A{}", "a=Bearer\n{}", "a=b;{}", "a=%E2%82%AC{}", "a%0A{}=b", "a={}"]
)
def test_a_header_in_any_form_stays_secret(variable, form, outputs):
    with Collector(status=401) as collector:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.url
        os.environ[f"OTEL_EXPORTER_OTLP_{variable}"] = form.format(SECRET)
        trained(Toy(), rows(2))
    assert finding("export-failed")
    assert SECRET not in outputs()


def test_a_header_with_a_line_break_is_named_by_its_variable(closed_port):
    os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT=closed_port, OTEL_EXPORTER_OTLP_HEADERS="a=b%0Ac")
    trained(Toy(), rows(2))
    assert "OTEL_EXPORTER_OTLP_HEADERS has a line break" in finding("export-failed")["message"]


def train_with_its_log(file):
    os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), 2)  # gRPC's core writes there
    logging.basicConfig(level=logging.DEBUG)
    trained(Toy(), rows(2))


@pytest.mark.parametrize(
    ("address", "headers"), [("http://me:{0}@{1}/{0}", ""), ("http://{1}", "a=%E2%82%AC{}"), ("http://{1}", "a!{}=b")]
)
def test_nor_does_grpc_tell(address, headers, closed_port, tmp_path):
    os.environ.update(OTEL_EXPORTER_OTLP_PROTOCOL="grpc", OTEL_EXPORTER_OTLP_TIMEOUT="0.5")
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = address.format(SECRET, closed_port)
    os.environ["OTEL_EXPORTER_OTLP_HEADERS"] = headers.format(SECRET)
    processes.apart(train_with_its_log, tmp_path / "log")
    assert "export-failed" in (log := (tmp_path / "log").read_text())
    assert SECRET not in log + str(report())


@pytest.mark.parametrize("variable", ["OTEL_EXPORTER_OTLP_ENDPOINT", "OBSERVATORY_PUSHGATEWAY_URL"])
@pytest.mark.parametrize(("status", "cause"), [(403, "HTTP 403 Forbidden"), (None, "Connection refused")])
def test_a_failed_export_names_its_cause_and_not_its_address(variable, status, cause, closed_port, outputs):
    with Collector(status=status, answer=SECRET.encode()) as collector:
        server = collector.url.removeprefix("http://") if status else closed_port
        os.environ.update({variable: f"http://me:{SECRET}@{server}/{SECRET}", "OTEL_EXPORTER_OTLP_TIMEOUT": "1.3"})
        trained(Toy(), rows(2))
    assert cause in finding("export-failed")["message"]
    assert SECRET not in outputs()


def test_the_users_own_use_of_opentelemetry_still_logs(caplog):
    with Collector() as collector:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.url
        trained(Toy(), rows(2))
    parse_env_headers("their own")
    assert "their own" in caplog.text


@pytest.mark.breaks_a_part
def test_an_exception_is_named_by_its_type_and_line(monkeypatch, outputs):
    monkeypatch.setattr(WeightGuard, "on_train_end", lambda self: int(SECRET))
    (provider := TracerProvider()).add_span_processor(SimpleSpanProcessor(spans := InMemorySpanExporter()))
    trained(Toy(), rows(2), ours={"tracer_provider": provider})
    exported = "".join(span.to_json() for span in spans.get_finished_spans())
    assert "ValueError at test_privacy.py:" in exported
    assert SECRET not in outputs() + exported


def test_our_error_does_not_show_the_one_that_was_being_handled():
    with pytest.raises(CheckpointError) as raised:
        try:
            int(SECRET)
        except ValueError as error:
            raise CheckpointError(describe(error))  # noqa: B904
    assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("address", ADDRESSES)
def test_an_address_in_any_setting_is_not_echoed(address):
    for name in OPTIONS.keys() - ({"run_name"} if "://" not in address else set()):
        try:
            shown = repr(Settings.load({name: address}, {}))
        except SettingsError as error:
            shown = "".join(traceback.format_exception(error)) + repr(error.__context__)
        assert SECRET not in shown, name
    assert SECRET not in shown_address(address)


def test_a_value_that_is_no_text_is_named_by_its_type():
    with pytest.raises(SettingsError, match="mode=<dict>") as raised:
        ObservatoryCallback(mode={"token": SECRET})
    assert SECRET not in str(raised.value)


def test_the_doctor_names_the_server_alone(closed_port):
    os.environ["OBSERVATORY_PUSHGATEWAY_URL"] = f"http://me:{SECRET}@{closed_port}/{SECRET}"
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://me:{SECRET}@{closed_port}/a b?token={SECRET}"
    done = observatory("doctor", code=1)
    assert (f"Pushgateway at http://{closed_port}/***: FAILS" in done.stdout, "refused" in done.stdout) == (True, True)
    assert SECRET not in done.stdout + done.stderr


@pytest.mark.parametrize(
    "words",
    [("run", f"HF_TOKEN={SECRET}", "x"), ("run", f"python x --token {SECRET}"), ("report", f"s3://me:{SECRET}@b/runs")],
)
def test_a_command_that_is_refused_is_not_echoed(words):
    assert SECRET not in observatory(*words, code=2).stderr
