"""A signal does what it would do without Observatory, whatever handlers the script has."""

import ctypes
import faulthandler
import functools
import multiprocessing
import os
import signal
import sys
import time

import pytest
import torch

import observatory
from observatory.integrations.transformers.resume.torn import TornCheckpoints
from observatory.memory.gc_pacing import GcPacing
from observatory.probes.batches import BatchCounter
from observatory.runtime.run import open_runs
from observatory.runtime.worker import Worker
from tests.support import processes
from tests.support.servers import Collector, eventually
from tests.support.toys import AfterStep, Toy, recorded, report, rows, trained, trainer

TERM = signal.SIGTERM


def exit_code(work, *args):
    _, [process] = processes.start(work, *args)
    process.join()
    return process.exitcode


def chain_or_exit():
    previous = signal.signal(TERM, lambda *args: previous(*args) if callable(previous) else sys.exit(143))


def chain_and_go_on():
    previous = signal.signal(TERM, lambda *args: callable(previous) and previous(*args))


def only_if_there_is_none():
    if signal.getsignal(TERM) is signal.SIG_DFL:
        signal.signal(TERM, lambda *_: sys.exit(7))


def set_a_handler_in_training(install):
    def act(step, _):
        if step == 2:
            install()
            signal.raise_signal(TERM)

    trained(Toy(), rows(8), AfterStep(act))


@pytest.mark.parametrize(("install", "code"), [(chain_or_exit, 143), (chain_and_go_on, 0), (only_if_there_is_none, 7)])
def test_a_handler_that_is_set_in_a_run_finds_the_default(install, code):
    assert exit_code(set_a_handler_in_training, install) == code


def set_a_handler_that_outlives_the_run():
    trained(Toy(), rows(4), AfterStep(lambda *_: signal.signal(TERM, lambda *_: os._exit(7))))
    signal.raise_signal(TERM)


def test_a_handler_that_is_set_in_a_run_still_works_after_it():
    assert exit_code(set_a_handler_that_outlives_the_run) == 7


def stop_by_a_handler_from_the_first_step():
    def act(step, control):
        if step == 1:
            signal.signal(TERM, lambda *_: setattr(control, "should_training_stop", True))
            open_runs()[-1].listen_for_sigterm()
        if step == 2:
            signal.raise_signal(TERM)

    trained(Toy(), rows(8), AfterStep(act))


def test_listening_again_covers_a_handler_that_was_set_in_the_run():
    processes.apart(stop_by_a_handler_from_the_first_step)
    assert report()["verdict"].startswith("Stopped at step 2 of 4 after a SIGTERM")


def terminated_in_the_last_step(marker):
    finish_slowly()
    trained(Toy(), rows(4), AfterStep(lambda step, _: step == 2 and terminate()))
    marker.touch()


def test_a_terminated_script_does_not_get_past_train(tmp_path):
    assert exit_code(terminated_in_the_last_step, tmp_path / "went on") == -TERM
    assert (report()["death"]["cause"], (tmp_path / "went on").exists()) == ("sigterm", False)


def restore_what_an_earlier_run_had():
    """As Trainer's just-in-time checkpoint does."""
    saved = []
    built = trainer(Toy(), rows(2), AfterStep(lambda *_: saved.append(signal.signal(TERM, print))))
    built.train()
    signal.signal(TERM, saved[0])
    built.model.spoil = lambda model, x, loss: signal.raise_signal(TERM) or loss
    built.evaluate(rows(2))


def test_a_handler_that_is_put_back_after_its_run_still_ends_the_process():
    assert (exit_code(restore_what_an_earlier_run_had), report()["death"]["cause"]) == (-TERM, "sigterm")


def the_handler_after_a_move():
    signal.signal(TERM, print)
    observatory.install()
    torch.nn.Linear(1, 1).to("meta")
    return signal.getsignal(TERM) is print


def test_loading_leaves_the_handler_alone():
    assert (processes.apart(the_handler_after_a_move), report()["kind"]) == (True, "load")


def terminate_new_children():
    def act(step, _):
        child = multiprocessing.Process(target=time.sleep, args=(5,))
        child.start()
        child.terminate()
        child.join()
        codes.append(child.exitcode)
        time.sleep(0.1)

    codes = []
    trained(Toy(), rows(16), AfterStep(act))
    return codes, signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_terminating_a_child_that_was_just_forked_ends_that_child_alone():
    assert processes.apart(terminate_new_children) == ([-TERM] * 8, set())


def send_it_again():
    def handler(number, frame):
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    signal.signal(TERM, handler)
    trained(Toy(), rows(8), AfterStep(lambda *_: signal.raise_signal(TERM)))


def test_a_sigterm_that_a_handler_sends_again_is_named():
    assert (exit_code(send_it_again), report()["death"]["cause"]) == (-TERM, "sigterm")


def finish_slowly(first=lambda: None):
    """Holds open the moment in which the run has ended and its end is not yet written."""
    finish = Worker._finish
    Worker._finish = lambda *args: (first(), time.sleep(0.3), finish(*args))


def terminate():
    os.kill(os.getpid(), TERM)


def terminated_as_it_ends(also_before):
    finish_slowly(lambda: (time.sleep(0.1), terminate()))
    trained(Toy(), rows(8), AfterStep(lambda step, _: also_before and step == 2 and signal.raise_signal(TERM)))


@pytest.mark.parametrize(("also_before", "status"), [(True, "killed"), (False, "finished")])
def test_a_sigterm_while_the_end_is_written_leaves_a_whole_record(also_before, status):
    assert exit_code(terminated_as_it_ends, also_before) == -TERM
    assert (len(recorded("end")), report()["status"]) == (1, status)


def wait_in_a_group_with_workers(ready, busy):
    def act(step, _):
        if step == 2:
            ready.touch()
            if busy:  # the thread hears it first, and the main thread comes back while that one is at work
                signal.pthread_sigmask(signal.SIG_BLOCK, [TERM, signal.SIGCHLD])
                ctypes.CDLL(None).read(reader, ctypes.create_string_buffer(1), 1)
            time.sleep(20)

    os.setpgid(0, 0)
    reader, writer = os.pipe()
    finish_slowly(lambda: os.write(writer, b"x"))
    trained(Toy(), rows(40), AfterStep(act), dataloader_num_workers=2)


@pytest.mark.parametrize("busy", [False, True])
def test_a_sigterm_that_also_kills_the_loaders_workers_still_exports(monkeypatch, tmp_path, busy):
    with Collector() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        _, [process] = processes.start(wait_in_a_group_with_workers, tmp_path / "ready", busy)
        eventually((tmp_path / "ready").exists)
        os.killpg(process.pid, TERM)
        process.join()
        assert (process.exitcode, bool(collector.spans), bool(collector.metrics)) == (-TERM, True, True)
    assert report()["death"]["cause"] == "sigterm"


def lose_a_worker_before_the_handler():
    signal.signal(TERM, lambda *_: os._exit(7))
    signal.signal(signal.SIGCHLD, preempt)
    Worker.flush = lambda _: signal.raise_signal(signal.SIGCHLD)
    trained(Toy(), rows(8), AfterStep(lambda *_: signal.raise_signal(TERM)))


def test_the_users_handler_runs_though_another_raises_while_the_record_is_flushed():
    assert exit_code(lose_a_worker_before_the_handler) == 7


def dump_stacks_at_sigterm(path, chain, handled, registered, sent):
    def reach(moment):
        if moment == registered:
            faulthandler.register(TERM, os.open(path, os.O_WRONLY | os.O_CREAT), all_threads=False, chain=chain)
        if moment == sent:
            signal.raise_signal(TERM)

    if handled:
        signal.signal(TERM, lambda *_: os._exit(7))
    reach("before")
    trained(Toy(), rows(4), AfterStep(lambda step, _: step == 1 and reach("during")))
    reach("after")


@pytest.mark.parametrize(
    ("chain", "handled", "registered", "sent", "code"),
    [
        (True, False, "before", "during", -TERM),
        (False, False, "before", "during", 0),
        (True, True, "before", "after", 7),
        (True, False, "during", "after", -TERM),
    ],
)
def test_a_handler_in_native_code_is_kept(tmp_path, chain, handled, registered, sent, code):
    assert exit_code(dump_stacks_at_sigterm, tmp_path / "stacks", chain, handled, registered, sent) == code
    assert "in reach" in (tmp_path / "stacks").read_text()


def stop_in_good_order():
    def act(step, control):
        if step == 2:
            signal.raise_signal(TERM)
            control.should_training_stop = True

    signal.signal(TERM, lambda *_: None)
    trained(Toy(), rows(8), AfterStep(act))


def test_a_run_that_a_handler_stops_early_says_so():
    processes.apart(stop_in_good_order)
    assert report()["verdict"] == "Stopped at step 2 of 4 after a SIGTERM, healthy."


@pytest.mark.parametrize(("code", "status"), [(0, "finished"), (None, "finished"), (1, "failed")])
def test_an_exit_fails_the_run_by_its_code(code, status):
    with pytest.raises(SystemExit):
        trained(Toy(), rows(8), AfterStep(lambda *_: sys.exit(code)))
    assert report()["status"] == status


class Preemption:
    def __call__(self, *_):
        raise TimeoutError


def preempt(*_):
    raise TimeoutError


@pytest.mark.parametrize(
    ("owner", "method", "number", "handler"),
    [
        (GcPacing, "on_step_start", signal.SIGUSR1, preempt),
        (GcPacing, "on_step_start", TERM, preempt),
        (BatchCounter, "count", signal.SIGUSR1, functools.partial(preempt, None)),
        (BatchCounter, "count", signal.SIGUSR1, Preemption()),
        (TornCheckpoints, "_choose", signal.SIGUSR1, Preemption().__call__),
    ],
)
def test_what_a_handler_raises_inside_our_code_reaches_the_user(monkeypatch, owner, method, number, handler):
    monkeypatch.setattr(owner, method, lambda *_: signal.raise_signal(number))
    before = signal.signal(number, handler)
    try:
        with pytest.raises(TimeoutError):
            trained(Toy(), rows(4))
    finally:
        signal.signal(number, before)


def preempted_in_a_trial(model, x, loss):
    if not torch.is_grad_enabled():
        signal.raise_signal(signal.SIGUSR1)
    return loss


def too_large_or_preempted(model, x, loss):
    if len(x) > 4:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return preempted_in_a_trial(model, x, loss)


def splits_a_step():
    trained(Toy(too_large_or_preempted), rows(8), batch=8)


def splits_an_evaluation():
    trainer(Toy(too_large_or_preempted), None, per_device_eval_batch_size=8).evaluate(rows(8))


def error_of(work):
    signal.signal(signal.SIGUSR1, preempt)
    with pytest.raises(Exception) as raised:
        work()
    return raised.typename


@pytest.mark.parametrize("work", [splits_a_step, splits_an_evaluation])
def test_what_a_handler_raises_in_a_trial_of_the_loss_reaches_the_user(work):
    assert processes.apart(error_of, work) == "TimeoutError"


@pytest.mark.breaks_a_part
def test_a_fault_of_ours_in_an_enum_is_not_taken_for_the_default_handlers(monkeypatch):
    monkeypatch.setattr(GcPacing, "on_step_start", lambda _: signal.Handlers("no such member"))
    assert trained(Toy(), rows(4)).state.global_step == 2
