import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from observatory import ObservatoryError
from observatory.cli.app import app
from observatory.cli.profile import profile
from observatory.core.profile_request import ProfileRequest, request_file
from observatory.runtime.run import open_runs
from tests.support.any_loop import LOOPS, with_trainer
from tests.support.servers import eventually
from tests.support.toys import AfterStep, Toy, distance, finding, report, rows, trained

pytestmark = pytest.mark.newest_only


def ask(steps):
    run = open_runs()[-1]
    ProfileRequest(1, steps).write(request_file(run.folder, 0))
    eventually(lambda: run.flush() or run.worker.profile_requests)


def traced(path):
    names = [event.get("name", "") for event in json.loads(Path(path).read_text())["traceEvents"]]
    return sorted(name for name in names if name.startswith("ProfilerStep#")), names.count("Optimizer.step#AdamW.step")


def trace():
    return Path(report()["path"], finding("profiled")["evidence"]["trace"])


@pytest.mark.parametrize("loop", LOOPS)
def test_the_next_steps_are_traced(loop):
    loop(lambda step: step == 2 and ask(2), steps=6)
    assert traced(trace()) == (["ProfilerStep#3", "ProfilerStep#4"], 2)


def test_a_run_that_ends_first_writes_what_it_has_and_trains_as_stock():
    built = trained(Toy(dropout=0.2), rows(8), AfterStep(lambda step, _: step == 3 and ask(5)))
    assert traced(trace()) == (["ProfilerStep#4"], 1)
    assert distance(built, trained(Toy(dropout=0.2), rows(8), ours=False)) == 0


def test_the_scripts_own_profiler_is_left_alone():
    with torch.profiler.profile() as own:
        with_trainer(lambda step: step == 1 and ask(1))
    assert "of its own" in finding("profiled")["message"]
    assert sum(event.name == "Optimizer.step#AdamW.step" for event in own.events()) == 4


def test_the_command_prints_the_trace_of_a_live_run(capsys):
    def after(step):
        if step == 1:
            asked.append(pool.submit(profile, Path(os.environ["OBSERVATORY_DIR"]), steps=1))
            eventually(lambda: open_runs()[-1].worker.profile_requests)

    asked = []
    with ThreadPoolExecutor() as pool:
        with_trainer(after)
    asked[0].result()
    assert traced(capsys.readouterr().out.splitlines()[0]) == (["ProfilerStep#2"], 1)


def test_the_command_refuses_a_run_that_has_ended():
    with_trainer()
    error = CliRunner().invoke(app, ["profile", os.environ["OBSERVATORY_DIR"]]).exception
    assert (type(error), "no live training run" in str(error)) == (ObservatoryError, True)
