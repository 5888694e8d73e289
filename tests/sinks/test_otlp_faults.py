"""OTLP where the collector or the variables are at fault."""

import os
import socket
import subprocess
import threading

import pytest
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from observatory.compat.opentelemetry import without_grpc_fork_handlers
from tests.support import processes
from tests.support.servers import Collector
from tests.support.toys import Toy, distance, row, rows, trained, warnings, weights

pytestmark = pytest.mark.newest_only
FORK_SUPPORT = "GRPC_ENABLE_FORK_SUPPORT"


def test_workers_forked_during_a_grpc_export_survive():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        os.environ.update(
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{silent.getsockname()[1]}",
            OTEL_EXPORTER_OTLP_PROTOCOL="grpc",
            OTEL_BSP_SCHEDULE_DELAY="50",
            OTEL_METRIC_EXPORT_INTERVAL="50",
            OTEL_EXPORTER_OTLP_TIMEOUT="0.5",
        )
        bare, ours, inherited = processes.apart(train_with_workers)
        silent.settimeout(1)
        silent.accept()[0].close()  # an export did hang
    assert (distance(bare, ours), inherited) == (0, "")


def train_with_workers():
    bare = trained(Toy(), rows(4), ours=False, num_train_epochs=10)
    ours = trained(Toy(), rows(4), num_train_epochs=10, dataloader_num_workers=2)
    return weights(bare), weights(ours), inherited_fork_support()


def test_a_forked_worker_starts_no_exporter_of_ours_and_still_the_users_own():
    assert processes.apart(threads_in_a_worker, False) == 0
    assert processes.apart(threads_in_a_worker, True) == 1


def threads_in_a_worker(has_own_processor):
    class Rows(list):
        def __getitem__(self, i):
            return row(sum("Otel" in thread.name for thread in threading.enumerate()))

    with Collector() as collector:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.url
        trained(Toy(), rows(2))
        own = has_own_processor and BatchSpanProcessor(InMemorySpanExporter())
        trained(model := Toy(), Rows(rows(2)), dataloader_num_workers=1)
        del own
    return model.seen[0]


def test_the_users_choice_of_fork_support_wins():
    os.environ[FORK_SUPPORT] = "1"
    with without_grpc_fork_handlers():
        assert inherited_fork_support() == "1"
    assert inherited_fork_support() == "1"


def inherited_fork_support():
    return subprocess.run(["printenv", FORK_SUPPORT], capture_output=True, text=True, check=False).stdout.strip()


@pytest.mark.parametrize(
    "endings",
    [{"ENDPOINT": " "}, {"ENDPOINT": "/\r"}, {"TRACES_ENDPOINT": "/v1/traces\r", "METRICS_ENDPOINT": "/v1/metrics "}],
)
def test_white_space_after_an_endpoint_loses_nothing(endings):
    with Collector() as collector:
        os.environ.update({f"OTEL_EXPORTER_OTLP_{name}": collector.url + end for name, end in endings.items()})
        trained(Toy(), rows(4))
    assert [span.name for span in collector.spans].count("train.step") == 2
    assert collector.metrics


@pytest.mark.parametrize("form", ["{}", '"http://{}"'])
def test_an_endpoint_may_lack_its_scheme_or_be_in_quotes(form):
    with Collector() as collector:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = form.format(collector.url.removeprefix("http://"))
        trained(Toy(), rows(4))
    assert [span.name for span in collector.spans].count("train.step") == 2


def test_spans_that_are_lost_at_the_end_are_counted_in_the_otlp_metric():
    with Collector() as healthy, Collector(status=400) as refusing:
        os.environ["OTEL_EXPORTER_OTLP_METRICS_ENDPOINT"] = f"{healthy.url}/v1/metrics"
        os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = f"{refusing.url}/v1/traces"
        trained(Toy(), rows(4))
    [point] = healthy.last_points("observatory_dropped_events_total")
    assert point.as_double + point.as_int == len(refusing.spans) > 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_METRIC_EXPORT_INTERVAL", "inf"),
        ("OTEL_METRICS_EXEMPLAR_FILTER", ""),
        ("OTEL_METRICS_EXEMPLAR_FILTER", '"ALWAYS_OFF"'),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "256"),
    ],
)
def test_a_variable_that_the_sdk_stumbles_over_loses_nothing(name, value):
    with Collector() as collector:
        os.environ.update({"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, name: value})
        trained(Toy(), rows(4))
    assert (bool(collector.spans), bool(collector.metrics), warnings()) == (True, True, [])
