"""`save_on_signal`. The oracle is a stock run that nothing interrupts."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import resource
import signal
import threading

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from torch.utils.data import DataLoader
from transformers import TrainerCallback

import observatory
from observatory.core.settings import Settings
from tests.support import processes
from tests.support.any_loop import with_accelerate, with_lightning, with_torch, with_trainer
from tests.support.patience import be_patient
from tests.support.servers import eventually
from tests.support.toys import AfterStep, Toy, distance, finding, findings, report, rows, trained, warnings, weights

USR1, TERM = signal.SIGUSR1, signal.SIGTERM


def exit_codes(work, *args, world=1):
    _, started = processes.start(work, *args, world=world)
    return [process.join() or process.exitcode for process in started]


def at(step, number=USR1):
    return lambda now, *_: now == step and signal.raise_signal(number)


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize(
    "typed", ["SIGUSR1", "usr1", " SigUsr1 ", str(int(USR1)), int(USR1), USR1, "-USR1", ["USR1", USR1]]
)
def test_a_signal_is_read_as_people_type_it(typed):
    assert Settings.load({"save_on_signal": typed}).save_on_signal == ("SIGUSR1",)


@pytest.mark.parametrize(
    ("typed", "hint"), [("9", "SIGKILL"), ("B:USR1@90", "alone"), (True, "name or"), ("SEGV", "name or")]
)
def test_a_signal_that_cannot_serve_is_refused(typed, hint):
    with pytest.raises(observatory.SettingsError, match=hint):
        Settings.load({"save_on_signal": typed})


def job(*callbacks, **options):
    return trained(Toy(dropout=0.2), rows(20), *callbacks, accumulate=2, num_train_epochs=2, **options)


class Upload(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        os.mkdir(f"{args.output_dir}/uploaded-{state.global_step}")


def preempted(out, step, number):
    be_patient()
    job(AfterStep(at(step, number)), Upload(), out=out, ours={"save_on_signal": "USR1, TERM"})


@pytest.mark.parametrize(("step", "number"), [(3, USR1), (5, TERM), (10, USR1)])
def test_trainer_saves_and_ends_by_the_signal_and_resumes_exactly(tmp_path, step, number):
    assert exit_codes(preempted, tmp_path, step, number) == [-number]
    assert (checkpoints(tmp_path), (tmp_path / f"uploaded-{step}").exists()) == ([f"checkpoint-{step}"], True)
    assert report()["verdict"] == f"Killed after step {step} ({number.name}; step {step} was saved)."
    assert distance(job(out=tmp_path, resume=True), job(ours=False)) == 0


def on_a_rank(out, steps, resume=None):
    be_patient()
    step = steps[torch.distributed.get_rank()]
    settings = steps != (None, None) and {"save_on_signal": "USR1"}
    return weights(job(AfterStep(at(step)), out=out, ours=resume or settings, resume=resume, **processes.DDP))


def whole_and_resumed(out):
    return distance(on_a_rank(out / "whole", (None, None)), on_a_rank(out, (None, None), resume=True))


@pytest.mark.newest_only
@pytest.mark.parametrize(("steps", "allowed"), [((None, 2), (2, 3)), ((3, 4), (3, 4)), ((None, 6), (6,))])
def test_all_ranks_save_one_step_whichever_the_signal_reaches(tmp_path, steps, allowed):
    assert exit_codes(on_a_rank, tmp_path, steps, world=2) == [-USR1] * 2
    saved = finding("saved-on-signal")
    assert (saved["step"] in allowed, saved["ranks"]) == (True, [0, 1])
    assert checkpoints(tmp_path) == [f"checkpoint-{saved['step']}"]
    if saved["step"] < 4:
        assert processes.on_ranks(whole_and_resumed, tmp_path) == [0, 0]


def collectives(settings):
    built = job(ours=settings, **processes.DDP)
    return built.state.global_step, torch.distributed.group.WORLD._get_sequence_number_for_group()


@pytest.mark.newest_only
def test_it_adds_no_collective():
    assert processes.on_ranks(collectives, {"save_on_signal": "USR1"}) == processes.on_ranks(collectives, {})


def with_workers(out, number):
    def wait_for_the_signal(model, x, loss):
        if len(model.seen) == 4:
            (out / "ready").touch()
            eventually((out / "sent").exists)
        return loss

    os.setpgid(0, 0)
    options = {"dataloader_num_workers": 1, "dataloader_prefetch_factor": 1, "ours": {"save_on_signal": number}}
    trained(Toy(wait_for_the_signal), rows(40), out=out, **options)


@pytest.mark.newest_only
@pytest.mark.parametrize("number", [USR1, TERM])
def test_a_signal_to_the_whole_process_group_spares_the_loaders_workers(tmp_path, number):
    _, [process] = processes.start(with_workers, tmp_path, number)
    eventually((tmp_path / "ready").exists)
    os.killpg(process.pid, number)
    threading.Timer(0.5, (tmp_path / "sent").touch).start()  # time for a worker to die, were it to
    process.join()
    assert (process.exitcode, checkpoints(tmp_path)) == (-number, ["checkpoint-3"])


def terminate_a_worker():
    def after(step):
        if step == 1:
            iterator = iter(DataLoader(rows(8), num_workers=1))
            next(iterator)
            [worker] = multiprocessing.active_children()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            worker.terminate()  # as multiprocessing does at the exit
            worker.join()

    with_trainer(after, save_on_signal="TERM")


@pytest.mark.newest_only
def test_such_a_worker_still_obeys_its_parent():
    assert exit_codes(terminate_a_worker) == [0]


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(USR1, handler)
    try:
        yield
        assert signal.getsignal(USR1) is handler
    finally:
        signal.signal(USR1, before)


def test_the_scripts_handler_runs_after_each_checkpoint_and_the_run_is_unchanged(tmp_path):
    seen = []
    with handling(lambda *_: seen.append(checkpoints(tmp_path))):
        built = job(AfterStep(at(2)), AfterStep(at(7)), out=tmp_path, ours={"save_on_signal": "usr1"})
    assert (seen, warnings()) == ([["checkpoint-2"], ["checkpoint-2", "checkpoint-7"]], [])
    assert distance(built, job(ours=False)) == 0


@pytest.mark.newest_only
@pytest.mark.parametrize("loop", [with_trainer, with_accelerate, with_lightning])
def test_what_the_scripts_handler_raises_reaches_it(tmp_path, loop):
    def requeue(*_):
        raise TimeoutError

    with handling(requeue), pytest.raises(TimeoutError):
        loop(at(2), out=tmp_path, save_on_signal="USR1")
    assert (
        finding("saved-on-signal")["step"],
        os.path.exists(finding("saved-on-signal")["evidence"]["checkpoint"]),
    ) == (2, True)


@pytest.mark.newest_only
def test_a_signal_after_the_last_step_is_not_lost():
    class Late(TrainerCallback):
        def on_train_end(self, *args, **kwargs):
            signal.raise_signal(USR1)

    heard = []
    with handling(lambda *_: heard.append(1)):
        job(Late(), ours={"save_on_signal": "USR1"})
    assert (heard, findings("saved-on-signal")) == ([1], [])


@pytest.mark.newest_only
def test_a_save_that_fails_still_passes_the_signal_on(tmp_path):
    (tmp_path / "checkpoint-2").touch()
    heard = []
    with handling(lambda *_: heard.append(1)):
        with_trainer(at(2), out=tmp_path, save_on_signal="USR1")
    assert (heard, warnings()) == ([1], ["save-on-signal-failed"])


def accelerate_loop(out, stop=None, resumes=False, is_stock=False):
    if not is_stock:
        observatory.install(save_on_signal="USR1")
    accelerator = Accelerator(cpu=True, project_config=ProjectConfiguration(str(out), automatic_checkpoint_naming=True))
    optimizer = torch.optim.AdamW((model := Toy(dropout=0.2)).parameters(), lr=0.01)
    scheduler, progress = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), torch.nn.BatchNorm1d(1)
    loader = DataLoader(rows(8), batch_size=2, shuffle=True)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    accelerator.register_for_checkpointing(progress)
    if resumes:
        accelerator.load_state()
    step = int(progress.num_batches_tracked)
    for _ in range(step // len(loader), 3):
        for batch in accelerator.skip_first_batches(loader, step % len(loader)) if step % len(loader) else loader:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            at(stop)(step := step + 1)
            scheduler.step()
            optimizer.zero_grad()
            progress.num_batches_tracked += 1
    return weights(model)


@pytest.mark.newest_only
def test_an_accelerate_loop_saves_after_its_own_lines_and_resumes_exactly(tmp_path):
    assert exit_codes(accelerate_loop, tmp_path, 2) + exit_codes(accelerate_loop, tmp_path, 8, True) == [-USR1] * 2
    assert finding("saved-on-signal")["evidence"]["checkpoint"] == str(tmp_path / "checkpoints/checkpoint_1")
    resumed = processes.apart(accelerate_loop, tmp_path, None, True)
    assert distance(resumed, accelerate_loop(tmp_path, is_stock=True)) == 0


@pytest.mark.newest_only
def test_lightning_saves_the_whole_step(tmp_path):
    with handling(lambda *_: None):
        with_lightning(at(2), out=tmp_path, save_on_signal="USR1")
    saved = torch.load(tmp_path / "last-2.ckpt", weights_only=False)
    batches = saved["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]
    assert (saved["global_step"], len(saved["optimizer_states"])) == (2, 1)
    assert (batches["processed"], batches["completed"]) == (2, 1)  # as in a checkpoint of its own after that step


def on_another_thread(**settings):
    (thread := threading.Thread(target=with_trainer, kwargs=settings)).start()
    thread.join()


@pytest.mark.newest_only
@pytest.mark.parametrize("loop", [with_torch, with_accelerate, on_another_thread])
def test_where_it_cannot_save_it_says_so_at_the_start_and_leaves_the_signal_alone(loop):
    handlers = set()
    loop(after_step=lambda step: handlers.add(signal.getsignal(USR1)), save_on_signal="USR1")
    assert (finding("save-on-signal-unavailable")["step"], handlers) == (1, {signal.SIG_DFL})


def killed_by(*numbers):
    be_patient()
    with_trainer(lambda step: step == 2 and [signal.raise_signal(number) for number in numbers])


@pytest.mark.newest_only
@pytest.mark.parametrize("number", [USR1, signal.SIGHUP])
def test_a_death_by_another_signal_is_named(number):
    assert (exit_codes(killed_by, number), report()["death"]["cause"]) == ([-number], number.name.lower())
    assert f"({number.name})" in report()["verdict"]


def stuck_with_the_gil(number):
    def after(step):
        if step == 2:
            libc = ctypes.PyDLL(None)  # whose calls keep the GIL
            libc.kill(os.getpid(), int(number))
            libc.sleep(120)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with_trainer(after)


@pytest.mark.newest_only
@pytest.mark.parametrize("number", [signal.SIGQUIT, signal.SIGALRM])
def test_a_signal_for_a_stuck_process_ends_it_and_is_named(number):
    assert (exit_codes(stuck_with_the_gil, number), report()["death"]["detail"]) == ([-number], number.name)


def read_address_zero():
    ctypes.string_at(0)


def crashing(in_a_child):
    def after(step):
        if step == 2 and not (in_a_child and (child := os.fork()) and os.waitpid(child, 0)):
            read_address_zero()
        if step == 3:
            signal.raise_signal(signal.SIGKILL)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with_trainer(after)


@pytest.mark.newest_only
def test_a_crash_in_native_code_is_named_with_the_users_line():
    assert (exit_codes(crashing, False), report()["death"]["cause"]) == ([-signal.SIGSEGV], "sigsegv")
    line = read_address_zero.__code__.co_firstlineno + 1
    assert report()["death"]["detail"] == f"SIGSEGV at test_preemption.py:{line} in read_address_zero"


@pytest.mark.newest_only
def test_a_childs_crash_is_not_taken_for_the_runs():
    assert (exit_codes(crashing, True), report()["death"]["cause"]) == ([-signal.SIGKILL], "unknown")


def what_a_run_leaves():
    with_trainer()
    return faulthandler.is_enabled(), os.listdir(report()["path"])


@pytest.mark.newest_only
def test_a_run_that_ends_leaves_no_crash_handler_or_file():
    assert processes.apart(what_a_run_leaves) == (False, ["rank-0.jsonl"])
