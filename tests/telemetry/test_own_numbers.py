import os
import subprocess
import sys
import threading

import numpy
import pytest
import torch
from transformers import Trainer

import observatory
from observatory.core.record_format import merge_steps
from tests.support.any_loop import LOOPS, with_trainer
from tests.support.servers import Collector
from tests.support.toys import Toy, finding, findings, recorded, report, rows, trained, warnings


@pytest.mark.newest_only
@pytest.mark.parametrize("loop", LOOPS)
def test_numbers_and_spans_are_recorded_under_their_step(loop):
    def within(model, x, loss):
        with observatory.span("score"):
            observatory.log({"before": len(model.seen) // 2 + 1, "own_loss": loss})
        return loss

    def after(step):
        observatory.log({"reward": numpy.float32(step / 2)})
        (other := threading.Thread(target=observatory.log, args=({"threaded": torch.tensor([step])},))).start()
        other.join()

    loop(after, spoil=within)
    steps = recorded("step")
    wanted = [
        {"before": s["step"], "own_loss": s["loss"], "reward": s["step"] / 2, "threaded": s["step"]} for s in steps
    ]
    assert [(step["logged"], list(step["spans"])) for step in steps] == [(each, ["score"]) for each in wanted]
    assert len(steps) == 4


@pytest.mark.newest_only
def test_what_is_logged_after_a_step_has_been_closed_keeps_its_number(uninstalled):
    observatory.install()
    optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters(), lr=0.1)
    for step in (1, 2, 3):
        model(torch.ones(1)).sum().backward()
        optimizer.step()
        observatory.log({"after": step})
    observatory.uninstall()
    assert [(line["between"], line["logged"]["after"]) for line in recorded("logged")] == [(1, 1), (2, 2), (3, 3)]


def test_trainers_log_gives_the_numbers_that_are_not_measured_anyway():
    class Rewarding(Trainer):
        def log(self, logs, *args, **kwargs):  # as trl does
            name = "eval_reward" if "eval_loss" in logs else "reward"
            super().log(logs | {name: self.state.global_step / 2, "text": "a sample"}, *args, **kwargs)

    plan = {"logging_steps": 2, "eval_strategy": "epoch", "init": {"eval_dataset": rows(4)}}
    trained(Toy(), rows(8), kind=Rewarding, **plan)
    assert [step.get("logged") for step in recorded("step")][:3] == [None, {"reward": 1}, None]
    assert (report()["logged"], findings("log-dropped")) == ({"reward": 2, "eval_reward": 2}, [])


@pytest.mark.newest_only
def test_they_reach_each_sink(tmp_path):
    def after(step):
        with observatory.span("outer"), observatory.span("inner"):
            observatory.log({"reward": step})

    events = []
    with Collector() as collector:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.url
        with_trainer(after, steps=1, prometheus_textfile=tmp_path / "m.prom", run_name="job", sinks=events.extend)
    spans = {span.name: span for span in collector.spans}
    assert [spans[name].parent_span_id for name in ("inner", "outer")] == [
        spans[name].span_id for name in ("outer", "train.step")
    ]
    assert [point.as_double for point in collector.last_points("observatory_logged")] == [1]
    text = (tmp_path / "m.prom").read_text()
    assert 'observatory_logged{name="reward",rank="0",run="job"} 1.0' in text
    assert 'observatory_span_seconds_total{name="inner",rank="0",run="job"}' in text
    assert [(e.logged, set(e.spans)) for e in events if getattr(e, "logged", None)] == [
        ({"reward": 1}, {"inner", "outer"})
    ]


@pytest.mark.newest_only
def test_names_are_bounded_and_what_is_no_number_is_left_out():
    def after(step):
        observatory.log({"vector": torch.ones(3), "text": "secret", "huge": 10**400, "x\n" * 200: 1})
        observatory.log(3)
        for index in range(100):
            with observatory.span(f"span{index}"):
                observatory.log({f"name{index}": index})

    with_trainer(after)
    last = recorded("step")[-1]
    assert (len(last["logged"]), len(last["spans"]), max(map(len, last["logged"]))) == (64, 32, 100)
    assert (len(findings("log-dropped")), "vector" in finding("log-dropped")["message"], warnings()) == (4, True, [])


@pytest.mark.newest_only
def test_merged_steps_keep_what_only_some_have_logged():
    line = {"at": 0, "us": [1] * 10, "spans": {"a": 2_000_000}}
    merged = merge_steps(
        [line | {"step": 1, "logged": {"a": 1, "b": 1}}, line | {"step": 2, "logged": {"a": 2}}, line | {"step": 3}]
    )
    assert (merged.logged, merged.spans) == ({"a": 2, "b": 1}, {"a": 6})


@pytest.mark.newest_only
def test_compiled_code_may_call_them_without_a_graph_break():
    @torch.compile(backend="eager", fullgraph=True)
    def double(x):
        with observatory.span("compiled"):
            observatory.log({"x": x.sum()})
            return 2 * x

    results = []
    with_trainer(lambda step: results.append(double(torch.ones(1)).item()), steps=2)
    assert (results, report()["logged"]) == ([2, 2], {})


@pytest.mark.newest_only
def test_outside_a_run_they_do_nothing_and_need_no_torch():
    code = "import observatory as o, sys\nwith o.span('a'): o.log({'a': 1})\nsys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.newest_only
def test_an_error_passes_through_a_span_that_is_still_timed():
    @observatory.span("failing")
    def fail():
        raise KeyError

    def after(step):
        with pytest.raises(KeyError):
            fail()

    with_trainer(after, steps=2)
    assert [list(step["spans"]) for step in recorded("step")] == [["failing"]] * 2
