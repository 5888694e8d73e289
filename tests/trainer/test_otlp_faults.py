"""OTLP where the collector or the variables are at fault."""

import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from observatory.sinks.otel_isolation import without_grpc_fork_handlers
from tests.support import processes
from tests.support.servers import Collector, eventually
from tests.support.toys import AfterStep, Toy, distance, finding, report, row, rows, trained, warnings, weights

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


REJECTS_TWO = ExportTraceServiceResponse(partial_success={"rejected_spans": 2, "error_message": "too old"})


def test_spans_that_an_answer_of_200_rejects_are_counted():
    with Collector(answer=REJECTS_TWO.SerializeToString()) as collector:
        os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = f"{collector.url}/v1/traces"
        trained(Toy(), rows(4))
    assert report()["dropped_events"] == 2 * len(collector.traces) > 0
    assert "rejected 2 spans: too old" in finding("export-failed")["message"]


def test_rejected_data_points_are_named():
    answer = ExportMetricsServiceResponse(partial_success={"rejected_data_points": 1})
    with Collector(answer=answer.SerializeToString()) as collector:
        os.environ["OTEL_EXPORTER_OTLP_METRICS_ENDPOINT"] = f"{collector.url}/v1/metrics"
        trained(Toy(), rows(4))
    assert "rejected 1 data point" in finding("export-failed")["message"]


@pytest.mark.parametrize(
    "answer", [b"{}", b"OK", ExportTraceServiceResponse(partial_success={"error_message": "hint"}).SerializeToString()]
)
def test_an_answer_that_rejects_nothing_is_no_failure(answer):
    with Collector(answer=answer) as collector:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.url
        trained(Toy(), rows(4))
    assert (bool(collector.spans), report()["dropped_events"], warnings()) == (True, 0, [])


@pytest.mark.parametrize("is_unavailable_first", [False, True])
def test_spans_that_are_rejected_over_grpc_are_counted(is_unavailable_first):
    dropped, answers = processes.apart(train_with_a_rejecting_grpc_server, is_unavailable_first)
    assert dropped == 2 * answers > 0


def train_with_a_rejecting_grpc_server(is_unavailable_first):
    requests = []

    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            requests.append(request)
            if is_unavailable_first and len(requests) == 1:  # the exporter then opens a new channel
                context.abort(grpc.StatusCode.UNAVAILABLE, "starting")
            return REJECTS_TWO

    def wait_for_an_answer(step, control):
        if step == 2:
            eventually(lambda: len(requests) > is_unavailable_first)

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), server)
    os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    os.environ.update(OTEL_EXPORTER_OTLP_PROTOCOL="grpc", OTEL_BSP_SCHEDULE_DELAY="50")
    server.start()
    trained(Toy(), rows(6), AfterStep(wait_for_an_answer))
    return report()["dropped_events"], len(requests) - is_unavailable_first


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
