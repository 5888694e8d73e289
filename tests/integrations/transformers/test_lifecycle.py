"""The callbacks leave nothing behind, and a fault of theirs never reaches training."""

import copy
import gc
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import weakref

import pytest
import torch
from accelerate import Accelerator
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import Trainer, TrainerCallback

import observatory
from tests.support import processes
from tests.support.servers import eventually
from tests.support.toys import (
    AfterStep,
    Toy,
    distance,
    finding,
    findings,
    report,
    rows,
    trained,
    trainer,
    warnings,
)

CALLBACKS = [getattr(observatory, name) for name in observatory.__all__ if name.endswith("Callback")]


def broken_row(model, x, loss):
    if len(model.seen) == 10:
        raise KeyError("a private sample")
    return loss


def patched(built):
    owners = (built, built.callback_handler, built.accelerator, built.optimizer, built.optimizer.optimizer)
    return [name for owner in owners for name, value in vars(owner).items() if type(value).__name__ == "Hook"]


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("callback", CALLBACKS)
def test_each_callback_works_alone_and_cleans_up(callback, late):
    stock = trained(Toy(), rows(20), ours=False)
    before = list(gc.callbacks), set(threading.enumerate())
    built = trainer(Toy(), rows(20), *([] if late else [callback()]), ours=False)
    if late:
        built.add_callback(callback)
    built.train()
    assert [report()[key] for key in ("status", "steps", "samples")] == ["finished", 10, 20]
    assert distance(built, stock) == 0
    assert (patched(built), gc.callbacks, dict(built.model._forward_hooks)) == ([], before[0], {})
    for thread in set(threading.enumerate()) - before[1]:
        thread.join(5)  # the one that hears signals is told to end, and not waited for
    assert set(threading.enumerate()) <= before[1]


@pytest.mark.parametrize("late", [False, True])
def test_an_exception_is_recorded_and_reaches_the_user(late):
    built = trainer(Toy(broken_row), rows(40), ours=not late)
    if late:
        built.add_callback(observatory.ObservatoryCallback())
    with pytest.raises(KeyError, match="a private sample"):
        built.train()
    summary = report()
    assert (summary["status"], summary["steps"], patched(built)) == ("failed", 5, [])
    assert summary["verdict"].startswith("Failed after step 5, in the phase forward (KeyError at test_lifecycle.py:")
    assert "private sample" not in str(summary)


def test_a_callback_added_in_mid_run_says_once_that_it_waits_for_the_next_call(caplog):
    add = AfterStep(lambda step, _: step == 2 and built.add_callback(observatory.ObservatoryCallback))
    built = trainer(Toy(), rows(12), add, ours=False, logging_steps=1)
    built.train()
    assert (caplog.text.count("runs without it"), os.path.exists(os.environ["OBSERVATORY_DIR"])) == (1, False)
    caplog.clear()
    built.train()
    built.log({"after": 1})
    assert (report()["steps"], "runs without it" in caplog.text) == (6, False)


def test_an_evaluation_joined_late_counts_its_first_batch_too():
    built = trainer(Toy(lambda model, x, loss: loss / x.min() * x.min()), None, ours=False)
    built.add_callback(observatory.ObservatoryCallback())
    built.evaluate(rows(20))
    assert (report()["status"], report()["samples"]) == ("finished", 20)
    assert finding("nonfinite-eval-loss")["evidence"] == {"nonfinite_batches": 1, "batches": 3}


def test_ctrl_c_leaves_a_whole_record():
    with pytest.raises(KeyboardInterrupt):
        trained(Toy(), rows(40), AfterStep(lambda step, _: step == 3 and signal.raise_signal(signal.SIGINT)))
    assert (report()["status"], report()["steps"]) == ("failed", 3)


def hang_after_step_seven():
    trained(Toy(), rows(40), AfterStep(lambda step, _: step == 8 and time.sleep(60)))


def test_a_live_run_is_running_and_then_killed():
    _, [process] = processes.start(hang_after_step_seven)

    def seven_steps():
        return os.path.exists(os.environ["OBSERVATORY_DIR"]) and time.sleep(0.1) is None and report()["steps"] == 7

    eventually(seven_steps)
    assert report()["status"] == "running"
    process.kill()
    process.join()
    assert (report()["status"], report()["death"]["cause"]) == ("killed", "unknown")
    assert report()["verdict"].startswith("Killed after step 7 (by SIGKILL")


@pytest.mark.parametrize("duplicate", [lambda built: pickle.loads(pickle.dumps(built)), copy.deepcopy])
def test_a_trainer_still_pickles(duplicate):
    twin = duplicate(trainer(Toy(), rows(8)))
    twin.train()
    assert (report()["steps"], twin.__class__) == (4, Trainer)


def test_a_model_can_be_copied_in_mid_run():
    copies = []
    model = Toy()
    trained(model, rows(4), AfterStep(lambda *_: copies.append(pickle.dumps(model))))
    assert b"observatory" not in copies[0]


@pytest.mark.parametrize("fails", [False, True])
def test_a_finished_trainer_is_freed_without_gc(fails):
    trained(Toy(), rows(4))
    gc.disable()
    try:
        built = trainer(Toy(broken_row if fails else None), rows(20), accumulate=2, save_steps=2)
        references = [weakref.ref(built), weakref.ref(built.model)]
        try:
            built.train()
        except KeyError:
            assert fails
        del built
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_callback_added_twice_and_reused_counts_each_run_once():
    callback = observatory.ObservatoryCallback()
    for n in (8, 12):
        trained(Toy(), rows(n), callback, observatory.TelemetryCallback())
        assert (report()["steps"], report()["samples"]) == (n // 2, n)
    assert len(os.listdir(os.environ["OBSERVATORY_DIR"])) == 2


def test_a_keyword_given_to_the_second_of_two_callbacks_counts():
    trained(
        Toy(lambda model, x, loss: loss * float("nan")),
        rows(4),
        observatory.ObservatoryCallback(),
        ours={"mode": "watch"},
    )
    assert 'mode="watch"' in finding("nonfinite-gradients")["action"]
    assert report()["mode"] == "watch"


def test_a_run_in_which_one_callback_corrects_is_not_said_to_watch():
    trained(Toy(), rows(4), observatory.TelemetryCallback(mode="watch"))
    assert report()["mode"] == "fix"


def test_a_callback_that_is_mixed_with_ours_hears_its_events():
    class Mine(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            self.steps = []

        def on_step_end(self, args, state, control, **kwargs):
            self.steps.append(state.global_step)

    class Both(observatory.ObservatoryCallback, Mine):
        pass

    trained(Toy(), rows(4), both := Both(), ours=False)
    assert (both.steps, report()["steps"]) == ([1, 2], 2)


@pytest.mark.newest_only
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.torchscript
def test_a_model_may_have_a_torchscript_layer():
    def run(ours):
        model = Toy()
        model.hidden = torch.jit.script(model.hidden)
        optimizers = torch.optim.AdamW(model.parameters()), None
        return trained(model, rows(8), init={"optimizers": optimizers}, accumulate=2, ours=ours)

    assert distance(run(True), run(False)) == 0


@pytest.mark.parametrize(
    "function", ["_flush", "on_attach", "undo"], ids=["the record opens", "at the start", "the end"]
)
def test_a_ctrl_c_as_a_run_opens_or_closes_leaves_the_next_one_guarded(function):
    def interrupt(frame, event, argument):
        closing = frame.f_back.f_code.co_name == "_end"
        if event == "call" and frame.f_code.co_name == function and closing == (function == "undo"):
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    built, callbacks = trainer(Toy(), rows(4)), len(gc.callbacks)
    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt)
        built.train()
    assert (len(gc.callbacks), "training_step" in vars(built)) == (callbacks, False)
    shutil.rmtree(os.environ["OBSERVATORY_DIR"], ignore_errors=True)
    built.train()
    assert (report()["status"], report()["steps"]) == ("finished", 2)


def test_a_removed_callback_records_nothing():
    built = trainer(Toy(), rows(4))
    built.remove_callback(observatory.ObservatoryCallback)
    assert built.train().global_step == 2
    assert not os.path.exists(os.environ["OBSERVATORY_DIR"])


def test_a_subclass_and_the_users_own_patches_keep_working():
    class Mine(Trainer):
        def train(self, note, **kwargs):
            return note, super(self.__class__, self).train(**kwargs).global_step

    built, calls = trainer(Toy(), rows(4), kind=Mine), []
    step = built.training_step
    built.training_step = theirs = lambda *args: calls.append(1) or step(*args)
    assert (built.train("hello"), len(calls), built.training_step) == (("hello", 2), 2, theirs)
    assert (report()["steps"], findings("correction-unavailable")) == (2, [])


def test_a_later_wrapper_around_our_hook_is_left_in_place():
    class Wraps(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            inner = built.training_step
            built.training_step = self.wrapper = lambda *args: inner(*args)

    built = trainer(Toy(), rows(4), wraps := Wraps())
    built.train()
    assert built.training_step is wraps.wrapper
    built.train()
    assert (report()["steps"], report()["samples"]) == (2, 4)


@pytest.mark.newest_only
@pytest.mark.parametrize("is_a_helper", [False, True])
def test_a_compiled_loss_function_is_left_as_it_is(is_a_helper):
    def summed(output, labels, num_items_in_batch):
        return (output["logits"] - labels).square().sum() / num_items_in_batch

    class Unlabelled(Toy):
        def forward(self, x, labels=None):
            return super().forward(x, x)

    def run(ours):
        torch.compiler.reset()
        counter = CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(summed, backend=counter)
        init = {"compute_loss_func": (lambda *args, **kwargs: compiled(*args, **kwargs)) if is_a_helper else compiled}
        return trained(Unlabelled(), rows(8), init=init, accumulate=2, ours=ours), counter.frame_count

    (ours, our_graphs), (stock, stock_graphs) = run(True), run(False)
    assert (distance(ours, stock), our_graphs, warnings()) == (0, stock_graphs, [])


def test_a_compiled_model_gets_no_added_graph():
    def graphs(ours):
        torch._dynamo.reset()
        count = []
        model = torch.compile(Quiet(), backend=lambda graph, inputs: count.append(1) or graph.forward)
        built = trained(model, rows(16), ours=ours, accumulate=2, remove_unused_columns=False)
        return len(count), built

    class Quiet(torch.nn.Linear):
        def __init__(self):
            torch.manual_seed(0)
            super().__init__(1, 1)

        def forward(self, x, labels, num_items_in_batch=None, **kwargs):
            return {"loss": (super().forward(x) - labels).pow(2).sum() / num_items_in_batch}

    (stock_graphs, stock), (our_graphs, ours) = graphs(False), graphs(True)
    assert (our_graphs, distance(ours, stock)) == (stock_graphs, 0)


@pytest.mark.breaks_a_part
def test_a_hook_whose_target_has_another_signature_steps_aside():
    class Odd(Trainer):
        def _load_rng_state(self):
            pass

    trained(Toy(), rows(8), kind=Odd)
    assert "Odd._load_rng_state is not as expected" in finding("probe-failed")["message"]
    assert report()["steps"] == 4


@pytest.mark.parametrize("has_registry", [False, True])
def test_super_of_type_self_reaches_the_parent(has_registry):
    calls = []

    class Parent(Trainer):
        if has_registry:

            def __init_subclass__(cls):
                calls.append(cls.__name__)

    class Own(Parent):
        def train(self, *args):
            calls.append("train")
            return super(type(self), self).train(*args)

        def compute_loss(self, *args, **kwargs):
            calls.append("loss")
            return super(type(self), self).compute_loss(*args, **kwargs)

        def num_examples(self, loader):
            return super(type(self), self).num_examples(loader)

    built = trained(Toy(), rows(4), kind=Own)
    assert (calls, report()["steps"]) == (["Own"] * has_registry + ["train", "loss", "loss"], 2)
    assert (built.num_examples(built.get_train_dataloader()), isinstance(built, Own)) == (4, True)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(Accelerator, "clip_grad_norm_"), (Accelerator, "backward"), (Trainer, "training_step"), (Trainer, "log")],
)
def test_a_class_that_a_front_end_patches_in_its_train_is_not_bypassed(monkeypatch, kind, name):
    calls, stock = [], getattr(kind, name)

    class FrontEnd(Trainer):
        def train(self, *args):
            monkeypatch.setattr(kind, name, lambda *args, **kwargs: calls.append(1) or stock(*args, **kwargs))
            return super().train(*args)

    trained(Toy(), rows(8), kind=FrontEnd, logging_steps=1)
    assert len(calls) == 4 + (name == "log")
