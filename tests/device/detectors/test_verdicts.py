"""The verdicts that need a device, and every query of the dashboards against real jobs and a real Prometheus."""

import itertools
import json
import math
import os
import re
import time

import pytest
import torch

import observatory
from tests.support import processes, servers, simdev
from tests.support.cli import ROOT
from tests.support.pipelines import generate, image_pipeline
from tests.support.servers import Collector, eventually, free_port
from tests.support.toys import MIB, AfterStep, Toy, costliest, finding, llama, nan_at, rows, slowly, text, trained

pytestmark = pytest.mark.usefixtures("uninstalled")


def test_a_throttled_gpu_is_the_first_verdict(nvml_stub):
    os.environ["NVML_STUB"] = "hot"
    trained(Toy(slowly(0.08)), rows(40), ours={"sample_interval": "200ms"})
    assert (costliest(), finding("gpu-throttled")["evidence"]["reasons"]) == ("gpu-throttled", ["thermal"])


def test_a_gpu_at_its_power_cap_is_healthy(nvml_stub):
    trained(Toy(slowly(0.08)), rows(40), ours={"sample_interval": "200ms"})
    assert costliest() is None


def test_replays_are_the_first_verdict():
    def fail_once_a_step(model, x, loss):
        if len(model.seen) not in failed:
            failed.add(len(model.seen))
            time.sleep(0.06)
            simdev.fail_allocation(1)
        return loss * 1

    failed = set()
    trained(Toy(fail_once_a_step), rows(40), ours={"disable": "retry-operator checkpointing offload-activations split"})
    assert costliest() == "replay-bound"


def test_offload_is_the_first_verdict():
    torch.manual_seed(0)
    model = Toy()
    model.dropout = torch.nn.Sequential(*(torch.nn.Linear(a, b) for a, b in itertools.pairwise(WIDTHS)))
    simdev.reset(40 * MIB)
    observatory.install()
    trained(model, rows(60), ours=False, optim="sgd", max_grad_norm=0.0)
    assert costliest() == "offload-bound"


WIDTHS = [4, *[1024] * 17, 4]


def two_ranks(port):
    trained(Toy(slowly(0.1)), rows(2000), ours={"prometheus_port": port, "run_name": "ranks"}, **processes.DDP)


def queries():
    """Each with the title of its panel, and with its variables filled in."""
    for file in sorted(set(ROOT.glob("dashboards/grafana/*.json")) - {ROOT / "dashboards/grafana/trace.json"}):
        board = json.loads(file.read_text())
        titled = [(note["name"], note) for note in board["annotations"]["list"]]
        titled += [(panel["title"], target) for panel in board["panels"] for target in panel.get("targets", ())]
        for title, target in titled:
            yield title, re.sub(r"\$__\w+", "5m", re.sub(r"\$(run|rank)", ".*", target["expr"]))


SILENT = 3
# By panel and run, from what the jobs below do and what the stand-in for NVML answers.
SHOWN = {
    ("State", "late"): 0,
    ("State", "ranks"): 1,
    ("Errors", "late"): 0,
    ("Warnings", "late"): 1,
    ("Data faults", "late"): 0,
    ("Loss faults", "late"): 1,
    ("Progress", "large"): 1,
    ("Dropped events", "large"): 0,
    ("Utilization", "large"): 0.87,
    ("Clock", "large"): 0.9,
    ("Temperature", "large"): 71,
    ("Power", "large"): 312.5,
    ("Calls", "images"): 1,
}


def test_every_query_of_every_panel_returns_data(nvml_stub, tmp_path):
    port, rank_port = free_port(), free_port(following=1)
    targets = {f"job{number}": f"127.0.0.1:{number}" for number in (port, rank_port, rank_port + 1)}
    with Collector() as collector, servers.prometheus(**targets) as query:

        def once_scraped(step, control):
            """So that what follows is an increase."""
            with observatory.span("scoring"):
                observatory.log({"reward": 0.5})
            if step == 2:
                eventually(lambda: query('observatory_gc_pause_seconds_count{run="large"}'))

        def by_run(title, **when):
            return {labels["run"]: value for labels, value in query(dict(queries())[title], **when)}

        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.url
        llama(8, 128).save_pretrained(tmp_path / "model")
        observatory.install(prometheus_port=port, peak_flops="1 TFLOPS", run_name="large")
        simdev.reset(3 * MIB)
        model = type(llama(1, 16)).from_pretrained(tmp_path / "model", attn_implementation="eager")
        data = [row | {"attention_mask": (torch.arange(16) < 12).long()} for row in text(8, 16)]
        options = {"save_steps": 4, "eval_strategy": "steps", "eval_steps": 4, "init": {"eval_dataset": data[:2]}}
        trained(model, data, AfterStep(once_scraped), ours=False, batch=1, **options)
        observatory.install(prometheus_port=port, run_name="images")
        generate(image_pipeline().to("npu"), "npu")
        trained(Toy(nan_at(2)), rows(8), ours={"prometheus_port": port, "run_name": "late"})
        _, ranks = processes.start(two_ranks, rank_port, world=2)
        try:
            eventually(lambda: by_run("Time left") and by_run("Waiting") and by_run("Ranks running")["ranks"] == 2)
            answers = {(title, expression): query(expression) for title, expression in queries()}
            exemplars = query("observatory_step_duration_seconds_bucket", "query_exemplars")
            assert by_run("State", time=time.time() + 200)["ranks"] == SILENT, "its heartbeat is then too old"
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        eventually(lambda: by_run("State")["ranks"] == SILENT)
    assert len(answers) > 50
    assert [asked for asked, series in answers.items() if not any(math.isfinite(value) for _, value in series)] == []
    shown = [((title, at.get("run")), value) for (title, _), series in answers.items() for at, value in series]
    assert [where for where, value in shown if value < 0] == []
    assert {where: value for where, value in shown if where in SHOWN} == pytest.approx(SHOWN)
    linked = {exemplar["labels"]["trace_id"] for series in exemplars for exemplar in series["exemplars"]}
    assert linked & {span.trace_id.hex() for span in collector.spans if span.name == "train.step"}
