"""The work of a step is counted here, not timed. benchmarks/ has the times."""

import sys

import pytest
import torch

from observatory import ObservatoryCallback, TelemetryCallback
from observatory.engine import steps as engine_steps
from observatory.integrations.transformers.loop import TrainerLoop
from tests.support.cli import ROOT
from tests.support.toys import AfterStep, Toy, logged, recorded, rows, trained, trainer


def our_calls_in_the_quietest_step(layers, within=("",), events=("call", "c_call")):
    model, counts, package = Toy(), [], tuple(str(ROOT / "observatory" / part) for part in within)
    model.dropout = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layers)))

    def count(frame, event, argument):
        counts[-1] += event in events and frame.f_code.co_filename.startswith(package)

    def next_step(step, control):
        counts.append(0)
        sys.setprofile(count if 100 <= step < 107 else None)

    trained(model, rows(216), AfterStep(next_step))
    return min(counts[99:106])


def test_a_step_costs_the_same_at_any_number_of_layers():
    assert 0 < our_calls_in_the_quietest_step(1) == our_calls_in_the_quietest_step(32)


def test_the_checks_only_note_the_rows_and_the_batch_of_a_steady_step():
    checks = ("data/checks", "guards/checks", "engine/rows.py", "integrations/torch/rows")
    checks += ("integrations/transformers/data_checks", "integrations/transformers/run_checks")
    assert our_calls_in_the_quietest_step(1, checks, ("call",)) <= 8


def test_every_step_is_measured_although_few_are_sampled():
    built = trained(Toy(), rows(301), num_train_epochs=2, logging_steps=1, logging_nan_inf_filter=False)
    steps = recorded("step")
    for key, name in (("loss", "loss"), ("norm", "grad_norm"), ("ep", "epoch")):
        assert [step[key] for step in steps] == pytest.approx(logged(built, name)[:302], abs=0.006)
    assert (sum(step["rows"] for step in steps), all(all(step["us"][:4]) for step in steps)) == (602, True)


def test_sampled_steps_grow_apart_but_go_on(monkeypatch):
    monkeypatch.setattr(engine_steps, "_LONGEST_GAP", 1e9)
    monkeypatch.setattr(engine_steps, "_FIRST_STEPS", 4)
    monkeypatch.setattr(engine_steps, "_STRIDE", 4)
    sampled = []
    note = AfterStep(lambda step, _: TrainerLoop.of(built).steps.is_sampled and sampled.append(step))
    built = trainer(Toy(), rows(100), note, TelemetryCallback(), ours=False)
    built.train()
    assert sampled == [1, 2, 3, 4, 5, 9, 13, 17, 21, 26, 32, 39, 48]


def test_a_run_leaves_its_callback_as_it_was():
    before = dict(vars(callback := ObservatoryCallback()))
    trained(Toy(), rows(4), callback, ours=False)
    assert vars(callback) == before
