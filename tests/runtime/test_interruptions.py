"""A run that hangs, dies, or is resumed."""

import ctypes
import os
import signal
import sys
import threading
import time

import psutil
import pytest

from observatory import RecordError
from observatory.report.terminal import render
from tests.support import processes
from tests.support.servers import eventually
from tests.support.toys import MIB, AfterStep, Toy, finding, findings, report, rows, slowly, trained, warnings


def so_far(key):
    try:
        return report()[key]
    except RecordError:
        return None


def test_a_stall_is_recorded_while_the_run_hangs_and_does_not_end_it():
    seen = []

    def stuck_on_a_lock(model, x, loss):
        if len(model.seen) == 10:
            eventually(lambda: so_far("stalled"))
            seen.append(report())
        return loss

    idle = threading.Event()
    threading.Thread(target=idle.wait, name="bystander", daemon=True).start()
    trained(Toy(stuck_on_a_lock), rows(20), ours={"stall_after": "500ms"})
    idle.set()
    stall = finding("stall")
    assert (seen[0]["verdict"].startswith("Stalled"), stall["step"], stall["evidence"]["phase"]) == (True, 6, "forward")
    assert "in stuck_on_a_lock" in render(seen[0])
    assert any(name.startswith("bystander") for name in stall["evidence"]["stacks"])
    assert (report()["status"], report()["steps"], report()["stalled"]) == ("finished", 10, False)


def test_a_long_evaluation_is_no_stall():
    model = Toy(lambda model, x, loss: time.sleep(0.01 if model.training else 1.5) or loss)
    options = {"eval_strategy": "steps", "eval_steps": 4, "init": {"eval_dataset": rows(2)}}
    trained(model, rows(16), ours={"stall_after": 0.5}, **options)
    assert (findings("stall"), report()["evaluations"]) == ([], 2)


def test_steps_redone_after_a_resume_are_lost_to_goodput(tmp_path):
    def crash(step, control):
        if step == 16:
            raise RuntimeError

    options = {"out": tmp_path / "job", "save_steps": 10}
    with pytest.raises(RuntimeError):
        trained(Toy(slowly(0.05)), rows(40), AfterStep(crash), **options)
    first = report()
    trained(Toy(slowly(0.05)), rows(40), resume=True, **options)
    second, goodput = report(), report()["goodput"]
    assert (goodput["restarts"], goodput["steps_redone"]) == (1, 6)
    assert goodput["wall_seconds"] == pytest.approx(first["wall_seconds"] + second["wall_seconds"])
    assert 20 * 0.05 < goodput["kept_seconds"] < first["goodput"]["kept_seconds"] + 10 * 0.05 + 0.3
    assert goodput["share"] < 1 - 6 * 0.05 / goodput["wall_seconds"]


def hang(wait, handler=None, settings=True, heap=0):
    if handler:
        signal.signal(signal.SIGTERM, handler)
    if heap:
        settings = {"host_memory_limit": psutil.Process().memory_info().rss + heap // 2, "mode": "watch"}
    kept = []

    def at_step_four(model, x, loss):
        if len(model.seen) == 6:
            kept.append(b"x" * heap * 2)
            wait()
        return loss

    trained(Toy(at_step_four), rows(20), ours=settings)


def in_python():
    time.sleep(50)


def in_native_code():
    """As in a collective: no signal makes it return to the interpreter."""
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def printing_to_a_full_pipe():
    """As when what reads the job's log has hung. The summary can then never be printed."""
    os.dup2(os.pipe()[1], 2)
    sys.stderr = sys.__stderr__
    os.write(2, b"x" * MIB)


def in_native_code_with_a_full_pipe():
    threading.Thread(target=printing_to_a_full_pipe, daemon=True).start()
    in_native_code()


def exit_with_seven(number, frame):
    raise SystemExit(7)


def ended_by(number, *args):
    _, [process] = processes.start(hang, *args)
    eventually(lambda: so_far("steps") == 3)
    time.sleep(1)
    os.kill(process.pid, number)
    process.join()
    return process.exitcode, report()["death"]


@pytest.mark.parametrize(
    ("wait", "handler", "code"), [(in_python, None, -15), (in_native_code, None, -15), (in_python, exit_with_seven, 7)]
)
def test_sigterm_keeps_its_effect_and_is_named(wait, handler, code):
    exit_code, death = ended_by(signal.SIGTERM, wait, handler)
    assert (exit_code, death["cause"], death["step"], death["phase"]) == (code, "sigterm", 3, "forward")
    assert death["host_memory"]["rss"] > 0


@pytest.mark.parametrize("wait", [printing_to_a_full_pipe, in_native_code_with_a_full_pipe])
def test_sigterm_ends_a_process_whose_output_is_blocked(wait):
    exit_code, death = ended_by(signal.SIGTERM, wait, None, {"summary": True})
    assert (exit_code, death["cause"]) == (-signal.SIGTERM, "sigterm")


def test_a_kill_near_the_hosts_limit_is_taken_for_that():
    _, death = ended_by(signal.SIGKILL, in_python, None, True, 200 * MIB)
    assert (death["cause"], death["step"], death["phase"]) == ("host-memory", 3, "forward")


def test_an_exception_is_named_with_its_line_and_phase_but_not_its_message():
    with pytest.raises(KeyError):
        hang(lambda: {}["a secret sample"])
    assert report()["verdict"].startswith(
        "Failed after step 3, in the phase forward (KeyError at test_interruptions.py"
    )
    assert "secret" not in str(report())


def test_the_users_handler_is_back_after_a_run_and_may_let_it_go_on():
    heard = []
    before = signal.signal(signal.SIGTERM, handler := lambda *_: heard.append(True))
    try:
        hang(lambda: signal.raise_signal(signal.SIGTERM))
        assert (heard, signal.getsignal(signal.SIGTERM), report()["steps"], warnings()) == ([True], handler, 10, [])
    finally:
        signal.signal(signal.SIGTERM, before)
