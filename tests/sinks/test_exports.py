"""Real exporters, read back from real servers."""

import contextlib
import json
import os
import random
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest
import wandb
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM, AutoTokenizer
from wandb.proto import wandb_internal_pb2

from tests.support import processes, servers
from tests.support.servers import Collector, eventually, free_port
from tests.support.toys import (
    AWKWARD,
    AfterStep,
    Toy,
    distance,
    finding,
    findings,
    nan_at,
    recorded,
    report,
    rows,
    slowly,
    trained,
    trainer,
    warnings,
)


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def value_of(text, name):
    [value] = [sample.value for sample in samples(text) if sample.name == f"observatory_{name}"]
    return value


def memory_tracer():
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter


@contextlib.contextmanager
def offline_wandb(folder):
    """Yields a list that holds the run's records afterwards."""
    quiet = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True, console="off")
    run, records = wandb.init(mode="offline", dir=folder, settings=quiet), []
    try:
        yield records
        assert wandb.run is run, "a borrowed run was finished"
    finally:
        run.finish()
        wandb.teardown()
    # LevelDB's log format: 32 KiB blocks of pieces, each behind a checksum, a length and a kind.
    data, at, pieces = next(Path(folder).glob("wandb/offline-run-*/*.wandb")).read_bytes(), 7, b""
    while at + 7 <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pieces += data[at + 7 : at + 7 + length]
        at += 7 + length
        at += left if (left := -at % 32768) < 7 else 0
        if kind in (1, 4):
            records.append(wandb_internal_pb2.Record.FromString(pieces))
            pieces = b""


def history(records):
    items = (record.history.item for record in records if record.HasField("history"))
    return [{item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in row} for row in items]


def test_a_real_fine_tune_is_read_back_from_prometheus_otlp_and_wandb(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    ids = tokenizer("The telescope follows a star across the night.")["input_ids"]
    model, port = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), free_port()
    with Collector() as collector, servers.prometheus(job=f"127.0.0.1:{port}") as query:
        os.environ.update(OBSERVATORY_PROMETHEUS_PORT=str(port), OTEL_EXPORTER_OTLP_ENDPOINT=collector.url)
        with offline_wandb(tmp_path) as records:
            data = [{"input_ids": ids, "labels": ids}] * 6
            trained(model, data, learning_rate=1e-4, report_to="wandb", logging_steps=1, run_name="night")
        eventually(lambda: query('observatory_running{run="night"} == 0'))
        assert [value for _, value in query("observatory_optimizer_steps_total")] == [3]
        assert [value for _, value in query("observatory_tokens_total")] == [6 * len(ids)]
    assert [span.name for span in collector.spans].count("train.step") == 3
    assert collector.last_points("observatory_optimizer_steps_total")[0].as_double == 3
    ours = [row for row in history(records) if "observatory/optimizer_steps_total" in row]
    assert (ours[-1]["observatory/optimizer_steps_total"], ours[-1]["observatory/global_step"]) == (3, 3)
    losses = [row["train/loss"] for row in history(records) if "train/loss" in row]
    assert (len(losses), losses[-1] < losses[0], warnings()) == (3, True, [])


def test_rows_that_the_user_logs_to_wandb_by_step_are_all_kept(tmp_path):
    with offline_wandb(tmp_path) as records:
        for step in (1, 2):
            wandb.log({"before": step}, step=step)
            trained(Toy(), rows(4), ours={"wandb": True})
            wandb.log({"after": step}, step=step)
    keys = ("before", "after", "observatory/global_step")
    assert [[row.get(key) for key in keys] for row in history(records)] == [[1, 1, 2], [2, 2, 2]]


def test_findings_become_wandb_alerts(tmp_path):
    with offline_wandb(tmp_path) as records:
        trained(Toy(nan_at(2)), rows(8), ours={"wandb": True})
    alerts = [(record.alert.title, record.alert.level) for record in records if record.HasField("alert")]
    assert alerts == [("Observatory: nonfinite-loss", "WARN")]


def test_wandb_that_was_asked_for_and_has_no_run_is_a_finding():
    trained(Toy(), rows(4), ours={"wandb": "yes"})
    assert "no wandb run" in finding("export-failed")["message"]


@pytest.mark.newest_only
def test_exporters_that_are_not_asked_for_are_not_imported():
    script = (
        "import sys, observatory; assert 'torch' not in sys.modules; observatory.ObservatoryCallback();"
        "print(sorted(sys.modules.keys() & {'prometheus_client', 'opentelemetry.sdk', 'observatory.sinks.wandb'}))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.endswith("[]\n")


def test_the_endpoint_is_live_valid_and_on_loopback():
    port, counts = free_port(), []

    def scrape():
        return servers.get(f"http://127.0.0.1:{port}/metrics")

    def at_step_ten(step, _):
        if step == 10:
            counts.append(eventually(lambda: re.search(r"optimizer_steps_total{.*} 9\.0", scrape()) is not None))

    built = trained(Toy(), rows(24), AfterStep(at_step_ten), ours={"prometheus_port": port, "run_name": AWKWARD})
    built.evaluate(rows(4))
    text = scrape()
    assert (counts, value_of(text, "optimizer_steps_total"), value_of(text, "evaluations_total")) == ([True], 12, 1)
    assert {sample.labels["run"] for sample in samples(text)} == {AWKWARD}
    assert not [sample for sample in samples(text) if "gpu" in sample.name or "tokens" in sample.name]
    subprocess.run([servers.program("promtool"), "check", "metrics"], input=text.encode(), check=True)
    [listener] = [c for c in psutil.Process().net_connections() if c.laddr.port == port and not c.raddr]
    assert listener.laddr.ip == "127.0.0.1"
    built.train()
    assert value_of(scrape(), "optimizer_steps_total") == 12


def test_a_run_is_still_running_after_another_of_its_name_has_ended_inside_it():
    ours, running = {"prometheus_port": free_port(), "run_name": "r"}, []

    def scrape():
        return servers.get(f"http://127.0.0.1:{ours['prometheus_port']}/metrics")

    def act(step, _):
        if step == 1:
            eventually(lambda: "observatory_running" in scrape())
            trainer(Toy(), None, ours=ours).evaluate(rows(2))
        if step == 4:
            eventually(lambda: re.search(r"optimizer_steps_total{.*} 3\.0", scrape()))
            running.append(value_of(scrape(), "running"))

    trained(Toy(), rows(8), AfterStep(act), ours=ours)
    assert (running, value_of(scrape(), "running")) == ([1], 0)


def port_is_free_in_a_forked_worker(port):
    class Rows(list):
        def __getitem__(self, i):
            assert not [c for c in psutil.Process().net_connections() if c.laddr.port == port]
            return super().__getitem__(i)

    options = {"dataloader_num_workers": 1, "ours": {"prometheus_port": port}}
    return trained(Toy(), Rows(rows(4)), **options).state.global_step


@pytest.mark.newest_only
def test_a_forked_worker_does_not_hold_the_port():
    assert processes.apart(port_is_free_in_a_forked_worker, free_port()) == 2


def test_a_short_job_reaches_the_pushgateway():
    with servers.pushgateway() as address:
        built = trained(Toy(), rows(10), ours={"pushgateway_url": address, "run_name": AWKWARD})
        built.evaluate(rows(2))
        pushed = [
            s for s in samples(servers.get(f"http://{address}/metrics")) if s.name.endswith("optimizer_steps_total")
        ]
    assert [(sample.labels["run"], sample.labels["rank"], sample.value) for sample in pushed] == [(AWKWARD, "0", 5)]


def test_a_gateways_password_is_sent_and_never_shown():
    with Collector(status=500) as gateway:
        trained(Toy(), rows(4), ours={"pushgateway_url": gateway.url.replace("//", "//me:s3cret@")})
    assert gateway.headers[0]["Authorization"] == "Basic bWU6czNjcmV0"
    assert "500" in finding("export-failed")["message"]
    assert "s3cret" not in str(report())


@pytest.mark.parametrize(
    ("setting", "file"), [("new/job.prom", "new/job.prom"), (".", "*.prom"), ("new/", "new/*.prom")]
)
def test_a_short_job_leaves_a_text_file(tmp_path, setting, file):
    trained(Toy(), rows(10), ours={"prometheus_textfile": f"{tmp_path}/{setting}"})
    [written] = tmp_path.glob(file)
    assert value_of(written.read_text(), "optimizer_steps_total") == 5


def job_named(name, folder):
    trained(Toy(), rows(2), ours={"prometheus_textfile": folder, "run_name": name})


@pytest.mark.newest_only
def test_jobs_that_share_a_folder_keep_their_own_text_files_until_those_are_stale(tmp_path):
    def runs_after(*names):
        for name in names:
            processes.apart(job_named, name, tmp_path)
        found = [sample for file in tmp_path.glob("*.prom") for sample in samples(file.read_text())]
        return sorted(sample.labels["run"] for sample in found if sample.name == "observatory_running")

    (tmp_path / "observatory-theirs.prom").write_text('observatory_running{run="theirs"} 0\n')
    assert runs_after("a/b", "a b", "a/b") == ["a b", "a/b", "theirs"]
    for file in tmp_path.glob("*.prom"):
        os.utime(file, (0, time.time() - 4000))
    assert runs_after("c") == ["c", "theirs"]


def test_each_step_is_a_trace_with_its_phases_below_it():
    with Collector() as collector:
        os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, OTEL_SERVICE_NAME="mine")
        os.environ["OTEL_EXPORTER_OTLP_HEADERS"] = "team=night"
        before = time.time_ns()
        trained(Toy(slowly(0.03)), rows(100), accumulate=2, save_steps=25)
    roots = [span for span in collector.spans if span.name == "train.step"]
    assert (len({span.trace_id for span in roots}), {span.parent_span_id for span in roots}) == (25, {b""})
    children = [span for span in collector.spans if span.parent_span_id == roots[3].span_id and span.name != "gc"]
    assert [span.name for span in children][:5] == ["data", "forward", "backward", "forward", "backward"]
    assert children[-1].name == "optimizer"
    assert before < roots[3].start_time_unix_nano <= children[0].start_time_unix_nano
    assert children[-1].end_time_unix_nano <= roots[3].end_time_unix_nano < time.time_ns()
    resource = {a.key: a.value.string_value for a in collector.traces[0].resource_spans[0].resource.attributes}
    assert (resource["service.name"], collector.headers[0]["team"]) == ("mine", "night")
    assert "checkpoint" in {span.name for span in collector.spans}
    assert not isinstance(trace.get_tracer_provider(), TracerProvider), "the global provider was set"


def test_fast_steps_are_sampled_but_slow_ones_and_findings_are_kept():
    (tracer, exporter), reader = memory_tracer(), InMemoryMetricReader()
    settings = {"tracer_provider": tracer, "meter_provider": MeterProvider([reader]), "traces_per_second": 1}
    trained(Toy(nan_at(150)), rows(600), AfterStep(lambda step, _: step == 200 and time.sleep(0.3)), ours=settings)
    kept = {
        span.attributes["observatory.step"]: span for span in exporter.get_finished_spans() if span.name == "train.step"
    }
    assert {150, 200} <= kept.keys()
    assert len(kept) < 100
    assert "nonfinite-loss" in [event.name for event in kept[150].events]
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points[0] for metric in scope.metrics}
    assert points["observatory_optimizer_steps_total"].value == points["observatory_step_duration_seconds"].count == 300
    assert report()["steps"] == 300


@pytest.mark.parametrize("destination", ["own provider", "collector", "collector that asks for a retry"])
def test_exporting_draws_none_of_the_users_random_numbers(destination):
    tracer, exporter = memory_tracer()
    trained(Toy(), rows(8), ours=False)
    untouched = random.getstate()
    with Collector(status=503 if "retry" in destination else 200) as collector:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.url
        for _ in range(1 if "retry" in destination else 2):
            trained(Toy(), rows(8), ours={"tracer_provider": tracer} if "own" in destination else True)
            assert random.getstate() == untouched
    ids = [span.context.span_id for span in exporter.get_finished_spans()] or [s.span_id for s in collector.spans]
    assert len(set(ids)) == len(ids) > 0 or "retry" in destination, "the same seed gave the same ids"


@pytest.mark.parametrize("is_own", [False, True])
def test_picking_exemplars_draws_none_of_the_users_random_numbers(is_own):
    trained(Toy(), rows(40), ours=False)
    untouched = random.getstate()
    with Collector() as collector:
        os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, OTEL_METRICS_EXEMPLAR_FILTER="always_on")
        os.environ["OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION"] = "base2_exponential_bucket_histogram"
        provider = MeterProvider([InMemoryMetricReader()])
        trained(Toy(), rows(40), ours={"meter_provider": provider} if is_own else True)
    assert random.getstate() == untouched
    counter = provider.get_meter("theirs").create_counter("theirs")
    for _ in range(200):
        counter.add(1)
    assert random.getstate() != untouched, "the user's own observations draw as they would without us"


@pytest.mark.newest_only
def test_steps_that_were_gathered_reach_the_collector_while_the_next_one_hangs():
    def has_five_steps():
        traced = [span.name for span in collector.spans].count("train.step")
        with contextlib.suppress(IndexError):  # the metrics may come after the spans
            return traced == 5 and collector.last_points("observatory_samples_total")[0].as_double == 10

    def slow_then_hanging(step, control):
        time.sleep(0.2)
        if step == 6:
            seen.append(eventually(has_five_steps, seconds=15))

    with Collector() as collector:
        os.environ.update(OTEL_BSP_SCHEDULE_DELAY="100", OTEL_METRIC_EXPORT_INTERVAL="200")
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"], seen = collector.url, []
        trained(Toy(), rows(12), AfterStep(slow_then_hanging), ours={"sample_interval": 1, "stall_after": 600})
    assert (seen, collector.last_points("observatory_samples_total")[0].as_double) == ([True], 12)


@pytest.mark.newest_only
def test_otlp_over_grpc():
    names = []

    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            names.extend(s.name for r in request.resource_spans for scope in r.scope_spans for s in scope.spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool)
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), server)
        os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        os.environ["OTEL_EXPORTER_OTLP_PROTOCOL"] = "grpc"
        server.start()
        processes.apart(train_four_steps)  # gRPC's threads do not survive the forks of later tests
        server.stop(0).wait()
    assert names.count("train.step") == 4


def train_four_steps():
    trained(Toy(), rows(8))


@pytest.mark.parametrize("variables", [{"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}])
def test_the_standard_variables_turn_traces_off(variables):
    with Collector() as collector:
        os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, **variables)
        trained(Toy(), rows(4))
    assert (collector.spans, bool(collector.metrics)) == ([], "OTEL_TRACES_EXPORTER" in variables)


@pytest.mark.parametrize(("name", "is_named"), [("otpl", True), ("console, OLTP", True), ("console", False)])
def test_a_misspelt_exporter_is_named_and_another_is_left_alone(name, is_named):
    with Collector() as collector:
        os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, OTEL_TRACES_EXPORTER=name)
        trained(Toy(), rows(4))
    assert (collector.spans, bool(collector.metrics), warnings()) == ([], True, ["export-failed"] * is_named)
    assert all("OTEL_TRACES_EXPORTER" in found["message"] for found in report()["findings"])


@pytest.mark.parametrize("fault", ["taken port", "refusing collector", "hanging collector", "400", "hanging gateway"])
@pytest.mark.newest_only
def test_a_failing_destination_is_one_finding_and_holds_nothing_up(fault, caplog):
    stock = trained(Toy(), rows(20), ours=False)
    with socket.create_server(("127.0.0.1", 0)) as silent, Collector(status=400) as refusing:
        port = silent.getsockname()[1]
        os.environ.update(
            {
                "taken port": {"OBSERVATORY_PROMETHEUS_PORT": str(port)},
                "refusing collector": {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"},
                "hanging collector": {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"},
                "400": {"OTEL_EXPORTER_OTLP_ENDPOINT": refusing.url},
                "hanging gateway": {"OBSERVATORY_PUSHGATEWAY_URL": f"127.0.0.1:{port}"},
            }[fault]
        )
        assert distance(trained(Toy(), rows(20)), stock) == 0
    assert (warnings(), report()["status"], report()["steps"]) == (["export-failed"], "finished", 10)
    assert [record.name for record in caplog.records if record.levelname != "INFO"] == ["observatory"]


@pytest.mark.newest_only
def test_a_span_processor_that_hangs_does_not_hold_up_the_record():
    class Hangs(SpanProcessor):
        def on_end(self, span):
            released.wait()

    released, provider = threading.Event(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(Hangs())
    try:
        trained(Toy(), rows(20), ours={"tracer_provider": provider})
    finally:
        released.set()
    assert (report()["status"], report()["steps"], warnings()) == ("finished", 10, ["export-failed"])
    assert report()["dropped_events"] >= 10


def train_on_a_disk_that_fills():
    def limit(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def fill_then_free(step, _):
        if step in (5, 20):
            time.sleep(0.5)
            limit(1500 if step == 5 else resource.RLIM_INFINITY)

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    return trained(Toy(), rows(60), AfterStep(fill_then_free), ours={"summary": False}).state.global_step


@pytest.mark.newest_only
def test_a_full_disk_is_one_finding_and_loses_nothing_once_there_is_room():
    assert processes.apart(train_on_a_disk_that_fills) == 30
    assert (report()["steps"], report()["damaged_lines"], len(findings("export-failed"))) == (30, 0, 1)


def test_a_record_folder_that_cannot_be_made_still_gives_a_summary(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert trainer(Toy(), rows(4), ours={"dir": tmp_path / "file/records"}).train().global_step == 2
    assert "Finished, with 1 warning (export-failed)." in capsys.readouterr().err


@pytest.mark.parametrize("temporality", ["cumulative", "delta"], ids=["summed by us", "summed by the SDK"])
def test_the_otlp_histogram_holds_each_step_and_links_to_its_trace(temporality):
    with Collector() as collector:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.url
        os.environ["OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE"] = temporality
        trained(Toy(), rows(12), AfterStep(lambda step, _: time.sleep(0.3 * (step == 3))), ours={"run_name": "r"})
        [point] = collector.last_points("observatory_step_duration_seconds")
    steps = [sum(step["us"]) / 1e6 for step in recorded("step")]
    assert (point.count, point.sum, point.min, point.max) == pytest.approx(
        (6, sum(steps), min(steps), max(steps)), abs=1e-4
    )
    slow = sum(point.bucket_counts[list(point.explicit_bounds).index(0.25) + 1 :])
    assert (sum(point.bucket_counts), slow) == (6, sum(step > 0.25 for step in steps))
    assert {pair.key: pair.value.string_value for pair in point.attributes} == {"run": "r", "rank": "0"}
    roots = {(span.trace_id, span.span_id) for span in collector.spans if span.name == "train.step"}
    assert set() < {(exemplar.trace_id, exemplar.span_id) for exemplar in point.exemplars} <= roots
