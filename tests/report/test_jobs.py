"""`observatory.load`, and a job that was resumed."""

import itertools
import json
import math
import os
import subprocess
import sys

import pandas as pd
import pytest

import observatory
from observatory import Finding, Interval, Plan, RunEnd
from observatory.detectors.history import Curve
from observatory.report import gate, terminal
from observatory.report.listing import list_runs
from observatory.report.reader import Record
from tests.support import cli
from tests.support.records import attempt, recorded
from tests.support.toys import AfterStep, Toy, nan_at, rows, trained

pytestmark = pytest.mark.newest_only


def test_a_real_job_that_crashed_and_was_resumed_reads_as_one(tmp_path):
    def log(step, control):
        with observatory.span("scoring"):
            observatory.log({"reward": step / 2})

    def crash(step, control):
        if step == 7:
            raise RuntimeError

    options = {"out": tmp_path / "job", "save_steps": 5, "num_train_epochs": 1}
    with pytest.raises(RuntimeError):
        trained(Toy(nan_at(3)), rows(20), AfterStep(log), AfterStep(crash), **options)
    trained(Toy(), rows(20), AfterStep(log), resume=True, **options)
    run = observatory.load()
    frame = pd.DataFrame(run.steps)
    assert frame[["step", "reward"]].values.tolist() == [[step, step / 2] for step in range(1, 11)]
    assert (list(frame.attempt), list(frame.step[frame.loss.isna()])) == ([1] * 5 + [2] * 5, [3])
    assert (frame["span/scoring"].notna().all(), list(frame.step[frame.save > 0])) == (True, [5, 10])
    assert ("nonfinite-loss", 1, 3) in [(found["code"], found["attempt"], found["step"]) for found in run.findings]
    assert (run.summary["steps"], run.summary["verdict"], list(run.summary["spans"])) == (
        5,
        "Finished, healthy.",
        ["scoring"],
    )
    [row] = list_runs(tmp_path / "records")
    assert (row["verdict"].startswith("Finished in attempt 2, with"), row["arguments"]["save_steps"]) == (True, 5)


def test_what_follows_a_step_joins_its_row_and_no_name_of_ours_is_overwritten(tmp_path):
    events = [
        Plan(1, 2),
        Interval("between", 0, 0.0, {"other": 1.0}, logged={"early": 1.0}),
        Interval("step", 1, 1.0, {"forward": 1.0}, loss=3.0, logged={"loss": 9.0, "f1": 0.25}, spans={"io": 0.25}),
        Interval("between", 1, 2.0, {"other": 1.0}, logged={"step": 7.0, "logged/loss": 8.0}, spans={"io": 0.5}),
        Interval("step", 2, 3.0, {"forward": 1.0}, loss=2.0),
        Interval("evaluate", 2, 4.0, {"evaluate": 2.0}, values={"f1": 0.5, "loss": 4.0}, logged={"kl": 1.0}),
        Interval("save", 2, 6.0, {"save": 3.0}, logged={"size": 5.0}),
        RunEnd(9.0, "finished"),
    ]
    run = observatory.load(recorded(tmp_path / "run", events))
    first = {"step": 1, "loss": 3, "logged/logged/loss": 9, "logged/loss": 8, "logged/step": 7, "logged/f1": 0.25}
    second = {"step": 2, "loss": 2, "evaluate/loss": 4, "f1": 0.5, "kl": 1, "size": 5, "evaluate": 2, "save": 3}
    for row, expected in zip(run.steps, (first | {"span/io": 0.75}, second | {"seconds": 1}), strict=True):
        assert {name: row[name] for name in expected} == expected
    assert run.summary["spans"] == {"io": 0.75}


def test_every_step_of_a_long_run_is_loaded_without_torch(tmp_path):
    recorded(tmp_path / "run", attempt(1, 3000))
    code = "import observatory, sys; print(len(observatory.load(sys.argv[1]).steps), 'torch' in sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(cli.ROOT)}
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True, env=environment)
    assert printed.split() == ["3000", "False"]


@pytest.fixture
def job(tmp_path):
    """Steps 1 to 13, then a start that died, then 11 to 20."""
    found = [Finding("kept", "warning", 4), Finding("redone", "error", 12)]
    recorded(tmp_path / "a", attempt(1, 13, *found, status="killed"), world_size=2)
    recorded(tmp_path / "a", attempt(1, 13, Finding("far", "warning", 5), status="killed"), rank=1, world_size=2)
    recorded(tmp_path / "b", attempt(11, 10, status="failed", startup=4.0), started=100.0)
    recorded(tmp_path / "c", attempt(11, 20), started=110.0)
    return Record(tmp_path)


def test_each_restart_has_its_cost_and_they_add_up_to_the_time_that_was_lost(job):
    summary = job.summary()
    names = ("steps_redone", "redone_seconds", "downtime_seconds", "startup_seconds", "seconds")
    costs = [[each["restart"][name] for name in names] for each in summary["attempts"][1:]]
    assert costs == [[3, 3, 85, 4, 92], [0, 0, 6, 2, 8]]
    assert (summary["job"]["restart_seconds"], summary["job"]["kept_steps"]) == (122 - 22, 20)
    assert (summary["steps"], summary["findings"], summary["goodput"]["restarts"]) == (10, [], 2)


def test_the_findings_of_kept_steps_stand_on_any_rank_and_the_others_are_only_shown(job):
    summary = job.summary()
    assert [gate.failures(summary, level) for level in ("warning", "error")] == [["kept", "far"], []]
    text = terminal.render(summary)
    assert text.startswith("Observatory: Finished in attempt 3, with 2 warnings (kept, far).")
    assert all(part in text for part in ("step 12  redone  (attempt 1, superseded)", "restart cost 92.0 s"))


def test_the_curves_have_each_step_once(job):
    steps, losses = zip(*job.curves()["step"]["loss"], strict=True)
    assert (steps, losses) == (tuple(range(1, 21)), pytest.approx([(1 if s <= 10 else 11) / s for s in steps]))


def test_runs_of_one_name_are_joined_by_their_output_dir(tmp_path):
    recorded(tmp_path / "a", attempt(1, 12, status="killed"), arguments={"output_dir": "x/out"})
    recorded(tmp_path / "b", attempt(1, 12, status="killed"), started=1.0, arguments={"output_dir": "y/out"})
    recorded(tmp_path / "c", attempt(11, 20), started=50.0, arguments={"output_dir": "x/out"})
    assert [each["run"] for each in Record(tmp_path).summary()["attempts"]] == ["a", "c"]


def test_a_name_that_changes_with_each_start_does_not_part_a_job(tmp_path):
    for index, (name, out) in enumerate([("a", "out"), ("b", "another")]):
        recorded(
            tmp_path / name, attempt(1, 12, status="killed"), name=name, started=index, arguments={"output_dir": out}
        )
    recorded(tmp_path / "c", attempt(11, 20), name="c", started=50.0, arguments={"output_dir": "out"})
    assert [row["attempts"] for row in list_runs(tmp_path)] == [["b"], ["a", "c"]]
    assert [step["step"] for step in observatory.load(tmp_path).steps] == list(range(1, 21))


def test_a_finished_job_that_is_started_again_is_still_healthy(tmp_path):
    for resume in (None, True):
        trained(Toy(), rows(8), out=tmp_path / "out", save_steps=4, resume=resume)
    assert observatory.load().summary["job"]["verdict"] == "Finished in attempt 2, healthy."


def test_a_thinned_curve_keeps_its_ends_its_spikes_and_its_nan():
    curve, odd = Curve(100), {12_345: 50.0, 20_001: -50.0, 33_333: math.inf}
    for step in range(1, 50_001):
        curve.add(step, odd.get(step, math.sin(step)))
    points = dict(curve.points())
    assert (odd.items() <= points.items(), min(points), max(points)) == (True, 1, 50_000)
    assert (25 < len(points) <= 100, max(b - a for a, b in itertools.pairwise(points)) < 5000) == (True, True)


@pytest.mark.parametrize(
    ("severity", "status", "level", "code"),
    [
        ("info", "finished", "warning", 0),
        ("warning", "finished", "WARNING", 1),
        ("warning", "finished", "error", 0),
        ("error", "finished", "warning", 1),
        ("error", "finished", "error", 1),
        ("info", "killed", "error", 1),
    ],
)
def test_the_report_is_a_gate_and_still_prints_json(severity, status, level, code, tmp_path):
    recorded(tmp_path / "run", attempt(1, 3, Finding("mine", severity, 2), status=status))
    done = cli.observatory("report", tmp_path, "--json", "--fail-on", level, code=code)
    assert (json.loads(done.stdout)["status"], "Fails on" in done.stderr) == (status, bool(code))


def test_a_misspelt_level_is_neither_a_pass_nor_a_failure(tmp_path):
    assert "Did you mean 'warning'?" in cli.observatory("report", tmp_path, "--fail-on", "warn", code=2).stderr
