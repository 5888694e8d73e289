"""What install() sees before any Trainer: loads, the allocator warmup, moves, and plain loops."""

import os
import sys
from pathlib import Path

import accelerate
import pytest
import torch
from transformers import AutoModelForCausalLM, modeling_utils

import observatory
from tests.support import simdev
from tests.support.servers import Collector
from tests.support.toys import MIB, Toy, distance, finding, findings, llama, report, text, trained, weights

pytestmark = pytest.mark.usefixtures("uninstalled")
has_warmup = pytest.mark.skipif(not hasattr(modeling_utils, "caching_allocator_warmup"), reason="it came with 4.50")
WEIGHTS = 5.26 * MIB


@pytest.fixture
def load(tmp_path):
    llama(8, 128).save_pretrained(tmp_path / "model")
    return lambda **placement: AutoModelForCausalLM.from_pretrained(tmp_path / "model", **placement)


def moves(kind):
    return [move for move in report()["moves"] if move["kind"] == kind]


@has_warmup
def test_a_limit_on_one_allocation_does_not_stop_the_load(load):
    right = weights(load())
    observatory.install()
    simdev.reset(64 * MIB, max_alloc=2 * MIB)
    assert distance(load(device_map={"": "npu:0"}), right) == 0
    evidence = finding("warmup-failed")["evidence"]
    assert (evidence["cause"], evidence["free_bytes"]) == ("allocation-limit", pytest.approx(64 * MIB, rel=0.05))
    assert evidence["largest_allocation_bytes"] == pytest.approx(2 * MIB, rel=0.02)
    assert [(move["outcome"], move["target"]) for move in moves("warmup")] == [("oom", "npu:0")]


@has_warmup
def test_a_full_device_is_told_from_a_limit(load):
    observatory.install()
    simdev.reset(3 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        load(device_map={"": "npu:0"})
    assert (finding("warmup-failed")["evidence"]["cause"], moves("load")[0]["outcome"]) == ("device-full", "oom")


@has_warmup
def test_watching_names_the_warmup_and_lets_it_fail(load):
    observatory.install(mode="watch")
    simdev.reset(64 * MIB, max_alloc=2 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        load(device_map={"": "npu:0"})
    assert 'mode="watch"' in finding("warmup-failed")["action"]


def test_what_precedes_a_run_belongs_to_it_and_is_traced_once(load, tmp_path):
    with Collector() as collector:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.url
        observatory.install(prometheus_textfile=tmp_path / "m.prom", run_name="r")
        model = load()
        assert (report()["kind"], report()["placement"]["places"]) == (
            "load",
            {"host": pytest.approx(WEIGHTS, rel=0.01)},
        )
        line = sys._getframe().f_lineno + 1
        model.to("npu")
        trained(model, text(4, 8), ours=False)
        model.cpu()
        assert (report()["kind"], report()["steps"], report()["placement"]["fits"]) == ("train", 2, True)
        assert [(move["source"], move["target"], move["line"]) for move in moves("move")] == [
            ("host", "npu:0", f"test_loading.py:{line}")
        ]
        assert (moves("load")[0]["what"], moves("move")[0]["bytes"]) == (
            "LlamaForCausalLM",
            pytest.approx(WEIGHTS, rel=0.01),
        )
        assert 'observatory_move_seconds{kind="load",rank="0",run="r"}' in (tmp_path / "m.prom").read_text()
        observatory.uninstall()
    assert [span.name for span in collector.spans if span.name in ("load", "move")] == ["load", "move", "move"]
    assert sorted(path.name.split("-")[2] for path in Path(os.environ["OBSERVATORY_DIR"]).iterdir()) == [
        "load",
        "train",
    ]


def test_a_model_that_bounces_is_named_and_its_later_moves_are_summed():
    observatory.install()
    model = Toy()
    for _ in range(40):
        model.npu().cpu()
    observatory.uninstall()
    assert (len(findings("device-bouncing")), len(moves("move"))) == (1, 20)
    assert "test_loading.py" in finding("device-bouncing")["evidence"]["line"]
    assert sum(way["transfers"] for way in report()["transfers"]) == 60


def test_a_dispatch_and_its_hooks_transfers(load):
    observatory.install()
    model = load(device_map="auto", max_memory={0: 3 * MIB, "cpu": 64 * MIB})
    on_host = report()["placement"]["places"]["host"]
    with torch.no_grad():
        for _ in range(3):
            model(torch.tensor([[1, 2]], device="npu"))
    observatory.uninstall()
    assert (moves("dispatch")[0]["outcome"], on_host > 2 * MIB) == ("ok", True)
    assert [(way["via"], way["bytes"]) for way in report()["transfers"]] == [("layer", 3 * on_host)]


@pytest.mark.parametrize("accelerated", [False, True])
def test_the_steps_of_a_plain_loop_are_measured(accelerated):
    class Wrapping(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    observatory.install()
    model = Toy().to("npu")
    torch.optim.SGD(model.parameters())  # so that both classes' steps call the hooks
    optimizer, backward = Wrapping(model.parameters(), lr=0.25), torch.Tensor.backward
    if accelerated:
        accelerator = accelerate.Accelerator()
        (model, optimizer), backward = accelerator.prepare(model, optimizer), accelerator.backward
    for _ in range(7):
        backward(model(torch.ones(2, 1, device="npu"), torch.ones(2, 1, device="npu"))["loss"])
        optimizer.step()
    observatory.uninstall()
    summary = report()
    assert (summary["status"], summary["steps"], summary["learning_rate"], summary["samples"]) == (
        "finished",
        7,
        0.25,
        12,  # with no loader, the first forward pass comes before the run
    )
    assert (summary["seconds"]["optimizer"] > 0, len(moves("move")), summary["device"]) == (True, 1, "npu:0")
