"""`slow-step`. A step is held until the run's thread has had its samples, however long that takes."""

import time

import pytest
import torch
from transformers import TrainerCallback

from observatory.runtime import slow_steps
from observatory.runtime.run import open_runs
from observatory.runtime.slow_steps import SlowSteps
from tests.support.any_loop import LOOPS, with_trainer
from tests.support.toys import AfterStep, Toy, findings, row, rows, trained, warnings

pytestmark = pytest.mark.newest_only
TURNS = [0]


@pytest.fixture(autouse=True)
def turns(monkeypatch):
    """Counts the turns of the sampler at which it could have taken a sample, on a host that is never busy."""
    sample = SlowSteps.sample

    def counting(self, is_stalled):
        sample(self, is_stalled)
        TURNS[0] += 1
        return 0.01

    monkeypatch.setattr(SlowSteps, "sample", counting)
    monkeypatch.setattr(SlowSteps, "_time_without_cpu", lambda self: 0.0)
    monkeypatch.setattr(slow_steps, "_LEAST_SLOW", 0.2)


def flush_my_cache():
    run = open_runs()[-1]
    wanted = TURNS[0] + 2  # one whole turn, in which the steps before have all been judged
    while TURNS[0] < wanted:
        run.flush()
        time.sleep(0.01)
    sampler = run.worker.slow_steps
    time.sleep(sampler._limit() if sampler._recent else 0.2)
    wanted = TURNS[0] + 20
    while TURNS[0] < wanted:
        time.sleep(0.01)


def named():
    """A busy host may hold another step in another place."""
    return [found["step"] for found in findings("slow-step") if found["evidence"]["function"] == "flush_my_cache"]


@pytest.mark.parametrize("loop", LOOPS)
def test_the_function_that_held_a_step_is_named_once_and_is_no_warning(loop):
    loop(lambda step: step in (22, 44) and flush_my_cache(), steps=45 if loop is with_trainer else 23, stall_after=600)
    assert (named(), "slow-step" in warnings()) == ([22], False)
    assert any("in flush_my_cache" in found["message"] for found in findings("slow-step"))


class SlowFirstRow(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        if self.reads == len(self) + 1:
            flush_my_cache()
        return row(index)


class Housekeeping(TrainerCallback):
    def on_epoch_end(self, args, state, control, **kwargs):
        if state.epoch == 1:
            flush_my_cache()


class SlowCheckpoint(TrainerCallback):
    def on_save(self, *args, **kwargs):
        flush_my_cache()


class SlowToPickle:
    def __reduce__(self):
        return flush_my_cache() or (int, ())


def compile_slowly():
    torch.compile(lambda x: x + 1, backend=lambda graph, inputs: flush_my_cache() or graph)(torch.ones(1))


def at_step(number, work):
    return AfterStep(lambda step, _: step == number and work())


LOOK_ALIKES = {
    "first steps": lambda _: trained(Toy(), rows(30), at_step(2, flush_my_cache)),
    "an epoch's start": lambda _: trained(Toy(), SlowFirstRow(rows(30)), num_train_epochs=2),
    "an epoch's end": lambda _: trained(Toy(), rows(30), Housekeeping(), num_train_epochs=2),
    "a checkpoint": lambda _: trained(Toy(), rows(30), SlowCheckpoint(), save_steps=15),
    "an evaluation": lambda _: trained(
        Toy(lambda model, x, loss: (model.training or flush_my_cache(), loss)[1]),
        rows(30),
        eval_strategy="steps",
        eval_steps=15,
        init={"eval_dataset": rows(2)},
    ),
    "the script's own saving": lambda out: trained(
        Toy(), rows(30), at_step(14, lambda: torch.save(SlowToPickle(), out))
    ),
    "compilation": lambda _: trained(Toy(), rows(30), at_step(14, compile_slowly)),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_what_is_slow_in_any_healthy_run_is_not_named(name, tmp_path):
    LOOK_ALIKES[name](tmp_path / "saved")
    assert named() == []


def test_a_thread_that_waits_for_a_cpu_is_not_blamed(monkeypatch):
    monkeypatch.setattr(SlowSteps, "_time_without_cpu", lambda self: time.perf_counter())
    trained(Toy(), rows(30), at_step(14, flush_my_cache))
    assert named() == []
