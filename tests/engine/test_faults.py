"""Whatever goes wrong around a run, or in Observatory, it ends with a bare run's weights."""

import contextlib
import ctypes
import gc
import logging
import os
import re
import select
import shutil
import socket
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainerCallback, default_data_collator

from observatory.core import signatures
from observatory.detectors.measurements import Measurements
from observatory.detectors.totals import RankTotals
from observatory.integrations.transformers.callbacks import ObservatoryCallback
from observatory.probes import batches, flops
from observatory.probes.host import HostProbe
from observatory.probes.timeline import PendingInterval
from observatory.runtime import inbox
from observatory.runtime.watchdog import Watchdog
from observatory.sinks import scrape_limits
from observatory.sinks.otel_metrics import OtelMetricSink
from observatory.sinks.otel_spans import OtelSpanSink
from observatory.sinks.prometheus import PrometheusSink
from observatory.sinks.record import RecordSink
from observatory.sinks.wandb import WandbSink
from tests.support import processes
from tests.support.servers import Collector, eventually, free_port, get
from tests.support.toys import (
    AfterStep,
    Toy,
    arguments,
    distance,
    finding,
    findings,
    report,
    row,
    rows,
    trained,
    trainer,
    warnings,
    weights,
)

PLAN = {"accumulate": 2, "save_steps": 3, "eval_strategy": "steps", "eval_steps": 3, "init": {"eval_dataset": rows(4)}}


def job(*callbacks, **options):
    return trained(Toy(dropout=0.1), rows(24), *callbacks, **PLAN | options)


@pytest.fixture
def bare():
    return weights(job(ours=False))


def broken(*args, **kwargs):
    raise ZeroDivisionError("ours")


@pytest.mark.parametrize("status", [429, 500])
@pytest.mark.newest_only
def test_a_collector_and_a_gateway_that_answer_with_an_error(bare, status):
    with Collector(status) as server:
        os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT=server.url, OBSERVATORY_PUSHGATEWAY_URL=server.url)
        assert distance(job(), bare) == 0
        assert server.headers
    assert (warnings(), report()["status"]) == (["export-failed"] * 2, "finished")


def test_a_collector_and_a_gateway_that_come_back_get_the_totals(bare):
    port, servers = free_port(), []

    def come_back(step, control):
        if step == 4:
            eventually(lambda: "export-failed" in warnings())
            servers.append(Collector(port=port))

    url = f"http://127.0.0.1:{port}"
    os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT=url, OBSERVATORY_PUSHGATEWAY_URL=url)
    os.environ.update(OTEL_BSP_SCHEDULE_DELAY="100", OTEL_EXPORTER_OTLP_TIMEOUT="1")
    assert distance(job(AfterStep(come_back)), bare) == 0
    with servers[0] as server:
        assert server.last_points("observatory_optimizer_steps_total")[0].as_double == 6
        assert "run.end" in {span.name for span in server.spans}
        assert any(b"observatory_optimizer_steps_total" in body for body in server.pushes)
    assert report()["dropped_events"] > 0


@pytest.mark.newest_only
def test_a_scrape_storm(bare):
    port, over = free_port(), threading.Event()

    def scrape():
        answers = [eventually(lambda: get(f"http://127.0.0.1:{port}/metrics"))]
        while not over.is_set():
            answers.append(get(f"http://127.0.0.1:{port}/metrics"))
        return len(answers)

    with ThreadPoolExecutor(4) as pool:
        storm = [pool.submit(scrape) for _ in range(4)]
        try:
            ours = job(AfterStep(lambda *_: time.sleep(0.1)), ours={"prometheus_port": port})
        finally:
            over.set()
    assert (distance(ours, bare), report()["steps"], sum(each.result() for each in storm) > 20) == (0, 6, True)


def test_connections_that_are_left_open_are_bounded_and_then_closed(monkeypatch):
    monkeypatch.setattr(scrape_limits, "_MOST_CONNECTIONS", 4)
    monkeypatch.setattr(scrape_limits, "_PATIENCE", 2.0)
    job(ours={"prometheus_port": (port := free_port())})
    with contextlib.ExitStack() as stack:
        *held, refused = [stack.enter_context(socket.create_connection(("127.0.0.1", port), 30)) for _ in range(5)]
        assert refused.recv(1) == b""
        assert not select.select(held, [], [], 0)[0]
        assert [connection.recv(1) for connection in held] == [b""] * 4
        assert "observatory_optimizer_steps_total" in eventually(lambda: get(f"http://127.0.0.1:{port}/metrics"))


@pytest.mark.newest_only
def test_the_endpoint_sleeps_until_it_is_scraped():
    def wakings():
        status = Path(f"/proc/self/task/{serving.native_id}/status").read_text()
        return int(re.search(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.MULTILINE)[1])

    before = set(threading.enumerate())
    job(ours={"prometheus_port": (port := free_port())})
    [serving] = (thread for thread in set(threading.enumerate()) - before if "serve_forever" in thread.name)

    def stays_asleep():
        first = wakings()
        time.sleep(0.7)  # Python's own server polls every 0.5 s
        return wakings() == first

    eventually(stays_asleep)
    assert "observatory_optimizer_steps_total" in get(f"http://127.0.0.1:{port}/metrics")


def dropped_in(text_file):
    return int(re.search(r"^observatory_dropped_events_total.* (\d+)\.0$", text_file.read_text(), re.MULTILINE)[1])


@pytest.mark.parametrize("lose", [Path.unlink, lambda file: file.write_bytes(b"")], ids=["deleted", "emptied"])
def test_the_lines_of_a_record_that_is_lost_in_mid_run_are_counted(tmp_path, lose):
    def lose_three_steps(step, control):
        if step == 4:
            eventually(lambda: report()["steps"] == 3)
            lose(Path(report()["path"], "rank-0.jsonl"))

    job(AfterStep(lose_three_steps), ours={"prometheus_textfile": tmp_path / "m.prom"})
    assert (report()["status"], report()["steps"], report()["damaged_lines"]) == ("finished", 3, 0)
    assert dropped_in(tmp_path / "m.prom") == report()["dropped_events"] >= 3


@pytest.mark.newest_only
def test_a_silent_gateway_is_waited_for_only_once(monkeypatch):
    waits, wait = [], threading.Event.wait

    def noting(event, timeout=None):
        if sys._getframe(1).f_code.co_name == "_close_by":
            waits.append(timeout)
        return wait(event, timeout)

    monkeypatch.setattr(threading.Event, "wait", noting)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        job(ours={"pushgateway_url": f"127.0.0.1:{silent.getsockname()[1]}"}).evaluate()
    assert (waits[0] > 0.3, waits[1] <= 0.3, warnings()) == (True, True, ["export-failed"])


def test_a_second_trainer_of_the_same_name_does_not_reset_the_firsts_counters():
    ours = {"prometheus_port": (port := free_port()), "run_name": "r"}

    def another(step, control):
        if step == 4:
            eventually(lambda: 'steps_total{rank="0",run="r"} 3.0' in get(f"http://127.0.0.1:{port}/metrics"))
            trained(Toy(), rows(4), ours=ours)

    trained(Toy(), rows(12), AfterStep(another), ours=ours)
    assert 'observatory_optimizer_steps_total{rank="0",run="r"} 8.0' in get(f"http://127.0.0.1:{port}/metrics")


def test_what_never_reached_the_disk_is_counted(tmp_path):
    (tmp_path / "file").touch()
    job(ours={"dir": tmp_path / "file/records", "prometheus_textfile": tmp_path / "m.prom"})
    assert dropped_in(tmp_path / "m.prom") >= 6


@pytest.mark.newest_only
@pytest.mark.parametrize("status", [500, 429])
def test_spans_that_are_lost_at_the_end_are_counted(tmp_path, status):
    with Collector(status) as server:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = server.url
        job(ours={"prometheus_textfile": tmp_path / "m.prom"})
    with Collector() as healthy:
        lost, os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = dropped_in(tmp_path / "m.prom"), healthy.url
        job()
    assert lost == pytest.approx(len(healthy.spans), rel=0.3)


@pytest.mark.newest_only
def test_a_slow_gateway_is_not_blamed_for_the_time_that_a_silent_collector_took():
    with socket.create_server(("127.0.0.1", 0)) as silent, Collector(delay=0.5) as gateway:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        job(ours={"pushgateway_url": gateway.url})
        eventually(lambda: b'code="export-failed"' in gateway.pushes[-1])
    assert [found["evidence"]["sink"] for found in findings("export-failed")] == ["OpenTelemetry"]


def test_one_refusal_of_the_last_push_loses_nothing():
    with Collector(status=iter([429, 200])) as gateway:
        job(ours={"pushgateway_url": gateway.url})
    assert (len(gateway.pushes), warnings()) == (2, [])


def test_a_record_that_is_replaced_by_an_earlier_copy_is_named():
    def put_back(step, control):
        if step == 4:
            eventually(lambda: report()["steps"] == 3)
            file = Path(report()["path"], "rank-0.jsonl")
            os.truncate(file, file.read_bytes().index(b'{"step":2') + 5)

    job(AfterStep(put_back))
    assert (report()["steps"], report()["damaged_lines"], report()["dropped_events"] >= 2) == (4, 1, True)
    assert "a shorter file" in finding("export-failed")["message"]


def test_a_folder_that_is_deleted_in_mid_run_begins_again(bare):
    assert distance(job(AfterStep(lambda step, _: step == 4 and shutil.rmtree(report()["path"]))), bare) == 0
    assert (report()["status"], report()["global_step"]) == ("finished", 6)
    assert "was deleted" in finding("export-failed")["message"]


def test_a_full_queue_is_counted_in_a_metric(bare, monkeypatch, tmp_path):
    monkeypatch.setattr(inbox, "QUEUE_LENGTH", 1)
    assert distance(job(ours={"prometheus_textfile": tmp_path / "m.prom", "run_name": "r"}), bare) == 0
    dropped = report()["dropped_events"]
    assert dropped > 0
    assert f'observatory_dropped_events_total{{rank="0",run="r"}} {dropped}.0' in (tmp_path / "m.prom").read_text()


@pytest.mark.breaks_a_part
@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (HostProbe, "read"),
        (HostProbe, "private_bytes"),
        (batches.BatchCounter, "count"),
        (batches, "other_losses"),
        (flops, "flops_per_token"),
        (PendingInterval, "resolve"),
        (Watchdog, "check"),
        (RankTotals, "add"),
        (Measurements, "points"),
        *((sink, "write") for sink in (RecordSink, PrometheusSink, OtelSpanSink, OtelMetricSink, WandbSink)),
    ],
)
@pytest.mark.newest_only
def test_each_probe_and_sink_may_raise(bare, monkeypatch, caplog, owner, method):
    monkeypatch.setattr(owner, method, broken)
    with Collector() as collector:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.url
        assert distance(job(ours={"prometheus_port": free_port(), "wandb": True, "peak_flops": 1e12}), bare) == 0
    said = [record.getMessage() for record in caplog.records if "ZeroDivisionError" in record.getMessage()]
    assert len(said) == len(set(said)) > 0


@pytest.mark.breaks_a_part
def test_each_hooked_internal_may_be_missing(bare, monkeypatch):
    check, names, missing = signatures.check, {}, None

    def checking(owner, name, *expected, **named):
        names[name] = None
        return check(object() if name == missing else owner, name, *expected, **named)

    monkeypatch.setattr(signatures, "check", checking)
    job()
    assert len(names) > 15
    for missing in list(names):
        assert distance(job(ours={"summary": False}), bare) == 0, missing


@pytest.mark.breaks_a_part
@pytest.mark.parametrize(
    ("missing", "stage"), [("training_step", "micro batch"), ("backward", "backward"), ("clip_grad_norm_", "clip")]
)
def test_the_update_stays_guarded_when_another_call_of_the_step_cannot_be_hooked(monkeypatch, missing, stage):
    check = signatures.check
    monkeypatch.setattr(signatures, "check", lambda owner, name, *rest: check(name != missing and owner, name, *rest))
    built = trained(Toy(lambda model, x, loss: loss * float("nan") if len(model.seen) == 4 else loss), rows(12))
    assert all(weight.isfinite().all() for weight in weights(built).values())
    assert (report()["steps"], report()["skipped_steps"]) == (6, 1)
    assert f"Timing {stage}" in [found["evidence"]["part"] for found in findings("probe-failed")]


def with_records_that_turn_read_only(folder):
    def lock(step, control):
        for path in (*folder.rglob("*"), folder) if step == 2 else ():
            path.chmod(0o555)

    if os.geteuid() == 0:  # who may write anywhere, until this process gives up its capabilities
        ctypes.CDLL(None).capset(struct.pack("Ii", 0x20080522, 0), bytes(24))
    said = []
    logging.getLogger("observatory").addFilter(lambda record: said.append(record.getMessage()))
    return weights(trained(Toy(), rows(24), AfterStep(lock), ours={"dir": folder})), said


@pytest.mark.newest_only
def test_a_disk_that_turns_read_only(tmp_path):
    got, [said] = processes.apart(with_records_that_turn_read_only, tmp_path / "records")
    assert (distance(got, trained(Toy(), rows(24), ours=False)), "Permission denied" in said) == (0, True)


def test_a_gc_threshold_of_one(bare):
    before = gc.get_threshold()
    gc.set_threshold(1)
    try:
        assert (distance(job(), bare), gc.get_threshold()[0]) == (0, 1)
    finally:
        gc.set_threshold(*before)
    assert (report()["steps"], sum(entry["cycles"] for entry in report()["gc"]) > 100) == (6, True)


def with_workers(method, persistent):
    options = {"dataloader_num_workers": 1, "dataloader_persistent_workers": persistent, "num_train_epochs": 2}
    data, results = [{name: value.tolist() for name, value in row.items()} for row in rows(12)], []
    for ours in (False, {"prometheus_port": free_port()}):
        built = trainer(Toy(dropout=0.1), data, ours=ours, **options)
        loader = built.get_train_dataloader()
        loader.base_dataloader.multiprocessing_context = method if ours else "fork"  # a spawn takes seconds
        built.get_train_dataloader = lambda loader=loader: loader
        built.train()
        results.append(built)
    return distance(*results)


@pytest.mark.parametrize(("method", "persistent"), [("fork", False), ("fork", True), ("spawn", True)])
@pytest.mark.newest_only
def test_dataloader_workers(method, persistent):
    assert processes.apart(with_workers, method, persistent) == 0
    assert (report()["steps"], len(list(Path(os.environ["OBSERVATORY_DIR"]).iterdir()))) == (12, 1)


def test_two_trainers_at_once(tmp_path):
    meeting = threading.Barrier(2, timeout=30)

    def build(name, n, ours):
        together = AfterStep(lambda step, _: ours and step <= 5 and meeting.wait())
        return trainer(Toy(), rows(n), together, ours=ours and {"dir": tmp_path / name})

    right, both = ([build("a", 12, ours), build("b", 20, ours)] for ours in (False, True))
    for built in right:
        built.train()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda built: built.train(), both))
    assert list(map(distance, both, right)) == [0, 0]
    for name, n in (("a", 12), ("b", 20)):
        os.environ["OBSERVATORY_DIR"] = str(tmp_path / name)
        assert (report()["samples"], warnings()) == (n, [])


def test_a_hyperparameter_search_gives_a_run_for_each_trial():
    import optuna

    def search(*callbacks):
        data = {"train_dataset": rows(12), "eval_dataset": rows(4)}
        built = Trainer(model_init=lambda: Toy(), args=arguments(), callbacks=list(callbacks), **data)
        best = built.hyperparameter_search(
            lambda trial: {
                "learning_rate": trial.suggest_float("learning_rate", 1e-3, 1e-1),
                "gradient_accumulation_steps": trial.number + 1,
            },
            n_trials=3,
            backend="optuna",
            sampler=optuna.samplers.RandomSampler(0),
        )
        return best.objective, best.hyperparameters

    assert search(ObservatoryCallback()) == search()
    assert len(list(Path(os.environ["OBSERVATORY_DIR"]).glob("*-train-*"))) == 3


def test_a_pruned_trial_has_neither_failed_nor_left_its_plan():
    import optuna

    data = {"train_dataset": rows(12), "eval_dataset": rows(4), "args": arguments(eval_strategy="steps", eval_steps=2)}
    Trainer(model_init=lambda: Toy(), callbacks=[ObservatoryCallback()], **data).hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-3, 1e-1)},
        n_trials=2,
        backend="optuna",
        pruner=type("SecondOnly", (optuna.pruners.BasePruner,), {"prune": lambda _, study, trial: trial.number})(),
    )
    assert (report()["status"], report()["steps"], warnings()) == ("finished", 2, [])


def test_a_subclass_may_rename_an_argument_or_give_it_a_default(bare):
    class Renaming(Trainer):
        def _save_checkpoint(self, model, trial=None, **kwargs):
            super()._save_checkpoint(model, trial, **kwargs)

        def prediction_step(self, model, batch, *args, **kwargs):
            return super().prediction_step(model, batch, *args, **kwargs)

        def evaluate(self, *args, **kwargs):
            self._save_checkpoint(self.model)
            self.prediction_step(self.model.eval(), batch=row(1), prediction_loss_only=True)
            return super().evaluate(*args, **kwargs)

    assert (distance(job(kind=Renaming), bare), warnings()) == (0, [])


def test_hooked_methods_may_be_called_by_keyword_and_may_gain_an_argument(bare):
    def call_all(step, control):
        if step == 2:
            built._save_checkpoint(model=built.model, trial=None)
            built._load_rng_state(None, loudly=True)
            with torch.random.fork_rng():
                built.training_step(model=built.model, inputs=default_data_collator(rows(2)))
            built.accelerator.clip_grad_norm_(parameters=built.model.parameters(), max_norm=1.0)
            built.model.zero_grad()

    class Newer(Trainer):
        def _load_rng_state(self, checkpoint, loudly=False):
            heard.append(loudly)

    heard = []
    built = trainer(Toy(dropout=0.1), rows(24), AfterStep(call_all), kind=Newer, **PLAN)
    built.train()
    assert (distance(built, bare), heard, report()["checkpoints"], warnings()) == (0, [True], 3, [])


def test_a_users_patch_that_comes_and_goes_with_each_step_piles_up_no_hooks():
    class Patching(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            self.before = before = built.accelerator.backward
            built.accelerator.backward = lambda *args, **kwargs: before(*args, **kwargs)

        def on_step_end(self, *args, **kwargs):
            built.accelerator.backward = self.before
            found.append(self.before)

    found = []
    built = trainer(Toy(), rows(20), Patching())
    built.train()
    assert len(set(map(id, found))) == 1


class OwnLoop(Trainer):
    """It fetches its own batches, and tells no callback that a step begins."""

    def _inner_training_loop(self, batch_size=None, args=None, **others):
        handler, loader = self.callback_handler, self.get_train_dataloader()
        self.create_optimizer_and_scheduler(len(loader))
        self.optimizer, self.current_gradient_accumulation_steps = self.accelerator.prepare(self.optimizer), 1
        handler.train_dataloader, self.state.max_steps = loader, len(loader)
        handler.on_train_begin(args, self.state, self.control)
        for batch in loader:
            self.training_step(self.model, batch)
            self.optimizer.step()
            self.model.zero_grad()
            self.state.global_step += 1
            handler.on_step_end(args=args, state=self.state, control=self.control)


def test_a_loop_of_the_users_own_is_measured_and_replayed():
    def run_out_once(model, x, loss):
        if len(model.seen) == 8 and not failed:
            failed.append(True)
            torch.empty(1 << 60, dtype=torch.uint8)
        return loss

    failed, right = [], trained(Toy(), rows(20), kind=OwnLoop, ours=False)
    assert distance(trained(Toy(run_out_once), rows(20), kind=OwnLoop), right) == 0
    assert (finding("oom-recovered")["step"], report()["steps"], report()["samples"]) == (5, 10, 20)
