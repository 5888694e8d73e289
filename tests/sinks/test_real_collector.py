"""The OTLP export through rotel, a real collector. It forwards what it has accepted to a receiver of ours."""

import contextlib
import os
import socket
import subprocess
from importlib import metadata

import pytest

import observatory
from tests.support.any_loop import with_trainer
from tests.support.patience import be_patient
from tests.support.processes import apart
from tests.support.servers import Collector, eventually, free_port
from tests.support.toys import warnings


@contextlib.contextmanager
def rotel(forward_to):
    """Yields its endpoint for each protocol."""
    port = free_port(following=1)
    agent = metadata.distribution("rotel").locate_file("rotel/rotel-agent")
    command = [agent, "start", f"--otlp-http-endpoint=127.0.0.1:{port}", f"--otlp-grpc-endpoint=127.0.0.1:{port + 1}"]
    command += ["--exporter=otlp", f"--otlp-exporter-endpoint={forward_to}", "--otlp-exporter-protocol=http"]
    process = subprocess.Popen(command, env={}, stdout=subprocess.DEVNULL)
    try:
        for each in (port, port + 1):
            eventually(lambda each=each: socket.create_connection(("127.0.0.1", each)).close() or True)
        yield {"http/protobuf": f"http://127.0.0.1:{port}", "grpc": f"http://127.0.0.1:{port + 1}"}
    finally:
        process.kill()
        process.wait()


def train_and_log():
    def after(step):
        with observatory.span("rollout"):
            observatory.log({"reward": step / 2})

    be_patient()
    with_trainer(after)


@pytest.mark.newest_only
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_real_collector_takes_the_spans_and_the_metrics(protocol):
    with Collector() as behind, rotel(behind.url) as endpoints:
        os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT=endpoints[protocol], OTEL_EXPORTER_OTLP_PROTOCOL=protocol)
        apart(train_and_log)  # gRPC's threads must not be in a process that forks later
        eventually(lambda: behind.metrics and {"run.end", "train.step"} <= {span.name for span in behind.spans})
        steps = {span.span_id for span in behind.spans if span.name == "train.step"}
        children = [span.name for span in behind.spans if span.parent_span_id in steps]
        assert (len(steps), children.count("forward"), children.count("rollout"), warnings()) == (4, 4, 4, [])
        assert [point.as_double for point in behind.last_points("observatory_logged")] == [2]
        assert [point.count for point in behind.last_points("observatory_step_duration_seconds")] == [4]
