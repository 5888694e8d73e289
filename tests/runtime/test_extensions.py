"""The user's own `detectors`, `sinks` and `on_finding`."""

import copy
import json
import pickle
import sys
import threading
import time

import numpy
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import observatory
from observatory import (
    Finding,
    Interval,
    ObservatoryCallback,
    PipelineCall,
    RunEnd,
    RunInfo,
    SettingsError,
    TelemetryCallback,
)
from observatory.runtime import ambient, extensions
from tests.support.toys import Toy, distance, finding, findings, nan_at, recorded, report, rows, trained, trainer

SETTINGS = ["detectors", "sinks", "on_finding"]


def is_step(event, step=None):
    return isinstance(event, Interval) and event.kind == "step" and step in (None, event.step)


class AtStepTwo:
    def detect(self, event):
        if is_step(event, 2):
            yield Finding("mine", message="It is step two.", evidence={"loss": numpy.float32(0.5)})


class Collected(list):
    write = list.extend


def test_a_detectors_finding_reaches_the_record_the_page_the_metrics_the_spans_and_the_log(tmp_path, caplog):
    provider, spans, heard = TracerProvider(), InMemorySpanExporter(), []
    provider.add_span_processor(SimpleSpanProcessor(spans))
    exports = {"tracer_provider": provider, "prometheus_textfile": tmp_path / "run.prom"}
    trained(Toy(), rows(8), ours={"detectors": AtStepTwo(), "on_finding": heard.append, **exports})
    assert (finding("mine")["step"], finding("mine")["evidence"]) == (2, {"loss": 0.5})
    assert "1 warning (mine)" in report()["verdict"]
    assert "It is step two." in observatory.show().html
    assert "It is step two." in caplog.text
    assert "To avoid it" not in caplog.text
    assert 'code="mine"' in (tmp_path / "run.prom").read_text()
    assert [event.name for span in spans.get_finished_spans() for event in span.events] == ["mine"]
    assert [found.code for found in heard] == ["mine"]


def test_a_function_may_return_one_finding_several_or_none_up_to_the_end_of_the_run():
    def detect(event):
        if isinstance(event, RunEnd):
            return [Finding("last", "info"), Finding("least", "error")]
        return Finding("first") if isinstance(event, RunInfo) else None

    trained(Toy(), rows(4), ours={"detectors": [detect]})
    assert [found["code"] for found in report()["findings"]] == ["first", "last", "least"]


def test_a_detector_that_fires_on_every_step_does_not_fill_the_record():
    trained(Toy(), rows(80), ours={"detectors": lambda event: is_step(event) and Finding("again")})
    assert [found["step"] for found in findings("again")] == [*range(1, 11), 16, 32]


def test_a_sink_gets_each_run_from_start_to_end_off_the_training_thread():
    events, threads = Collected(), set()
    built = trained(Toy(), rows(8), ours={"sinks": [events, lambda _: threads.add(threading.current_thread())]})
    built.evaluate(rows(2))
    assert [event.step for event in events if is_step(event)] == [1, 2, 3, 4]
    assert [type(event) for event in events if isinstance(event, RunInfo | RunEnd)] == [RunInfo, RunEnd] * 2
    assert threads
    assert threading.current_thread() not in threads


def test_a_slow_function_has_had_every_finding_when_train_returns(monkeypatch):
    monkeypatch.setattr("observatory.runtime.run._CLOSE_WAIT", 0.5)
    heard = []
    many = {"detectors": lambda event: [Finding(f"mine-{n}") for n in range(4) if isinstance(event, RunEnd)]}
    trained(Toy(nan_at(2)), rows(8), ours={"on_finding": lambda found: heard.append(time.sleep(0.15) or found), **many})
    assert sorted(found.code for found in heard) == sorted(found["code"] for found in report()["findings"])


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("fault", ["raises", "exits", "blocks"])
def test_one_that_fails_is_named_once_and_hurts_nothing(setting, fault, monkeypatch):
    monkeypatch.setattr(extensions, "_BLOCKED_AFTER", 0.3)
    release, calls, heard = threading.Event(), [], []

    def broken(argument):
        calls.append(argument)
        {"raises": lambda: int("a secret"), "exits": sys.exit, "blocks": release.wait}[fault]()

    others = TelemetryCallback(on_finding=heard.append, detectors=AtStepTwo())
    try:
        built = trained(Toy(), rows(8), others, ours={setting: broken})
    finally:
        release.set()
    (failure,) = findings("extension-failed")
    assert f"broken in `{setting}`" in failure["message"]
    assert "secret" not in failure["message"]
    assert (len(calls), report()["status"], report()["steps"]) == (1, "finished", 4)
    assert sorted(found.code for found in heard) == ["extension-failed", "mine"]
    assert distance(built, trained(Toy(), rows(8), ours=False)) == 0


def test_one_that_stays_blocked_is_not_called_by_later_runs(monkeypatch):
    monkeypatch.setattr(extensions, "_BLOCKED_AFTER", 0.2)
    release = threading.Event()
    built = trained(Toy(), rows(4), ours={"sinks": lambda events: release.wait()})
    for _ in range(5):
        built.evaluate(rows(2))
    assert sum(thread.name == "observatory-extension" for thread in threading.enumerate()) == 1
    release.set()


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        ("too high", "returned a str"),
        (Finding("mine", "fatal"), "severity"),
        (Finding("straggler"), "built in"),
        (Finding("mine", step=-3), "step"),
        (Finding("mine", evidence={"weights": numpy.zeros(300_000)}), "evidence"),
        (Finding("mine", evidence={"nested": json.loads("[" * 40 + "]" * 40)}), "evidence"),
        ([Finding(f"mine-{n}", "info") for n in range(100)], "at most 64 codes"),
    ],
)
def test_a_wrong_result_is_explained(result, reason):
    trained(Toy(), rows(4), ours={"detectors": lambda event: result})
    assert reason in finding("extension-failed")["message"]
    assert report()["damaged_lines"] == 0


def test_changing_an_event_does_not_change_the_record():
    def scribble(event):
        if is_step(event):
            event.loss = "gone"
            event.seconds.clear()

    trained(Toy(), rows(8), ours={"detectors": scribble})
    assert [line["loss"] > 0 and sum(line["us"]) > 0 for line in recorded("loss")] == [True] * 4


async def _asynchronous(event): ...


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(
    ("value", "reason"),
    [("slack", "expected a function"), ([3], "expected a function"), (AtStepTwo, "pass an instance"),
     (lambda: None, "one argument"), (_asynchronous, "async")],
)  # fmt: skip
def test_a_wrong_type_is_refused(setting, value, reason):
    with pytest.raises(SettingsError, match=f"{setting}=.*{reason}"):
        ObservatoryCallback(**{setting: value})


@pytest.mark.parametrize("setting", ["sinks", "on_finding"])
def test_a_generator_function_is_refused_where_nothing_would_run_it(setting):
    with pytest.raises(SettingsError, match=f"{setting}=.*generator function"):
        ObservatoryCallback(**{setting: lambda given: (yield given)})


def test_a_callback_pickles_with_what_can_be_pickled_and_a_deep_copy_keeps_all(caplog):
    sink = Collected()
    callback = ObservatoryCallback(detectors=AtStepTwo(), on_finding=lambda found: None, sinks=sink)
    sink.owner = callback
    restored = pickle.loads(pickle.dumps(callback))
    assert (restored.settings.on_finding, len(restored.settings.sinks)) == ((), 1)
    assert "<lambda> cannot be pickled" in caplog.text
    trained(Toy(), rows(8), restored, ours=False, save_steps=2)
    assert findings("mine")
    trained(Toy(), rows(8), copy.deepcopy(callback), ours=False, save_steps=2)
    assert sum(map(is_step, sink)) == 4


@pytest.mark.newest_only
def test_a_pipelines_calls_reach_a_detector_and_its_findings_the_function(uninstalled):
    from tests.support.pipelines import generate, image_pipeline  # diffusers needs a recent transformers

    heard = []

    def detect(event):
        return Finding("few-steps", evidence={"steps": event.steps}) if isinstance(event, PipelineCall) else None

    pipe = observatory.watch(image_pipeline(), detectors=detect, on_finding=heard.append)
    generate(pipe)
    observatory.unwatch(pipe)
    assert [(found.code, found.evidence) for found in heard] == [("few-steps", {"steps": 3})]


def test_a_finding_from_before_the_run_reaches_each_function_once(uninstalled):
    installed, own = [], []
    observatory.install(on_finding=installed.append)
    ambient.tell(Finding("warmup-failed"))
    trainer(Toy(), rows(4), TelemetryCallback(on_finding=own.append)).train()
    assert [found.code for found in installed] == [found.code for found in own] == ["warmup-failed"]
