"""`observatory list`."""

import json
import shutil

import pytest

from observatory import Finding, RunEnd
from observatory.core.record_format import encode
from observatory.report import brief, comparison, listing, table
from observatory.report.listing import list_runs
from observatory.report.reader import Record
from tests.support import toys
from tests.support.cli import observatory
from tests.support.records import attempt, recorded

pytestmark = pytest.mark.newest_only


@pytest.fixture
def sweep(tmp_path):
    for number, (rate, rank, status) in enumerate([(0.1, 8, "failed"), (0.01, 16, "finished")]):
        arguments = {"learning_rate": rate, "seed": 1, "output_dir": f"out{number}", "peft": {"r": rank, "bias": None}}
        folder = tmp_path / f"out{number}/_observatory/run{number}"
        recorded(folder, attempt(1, 4 + number, status=status), name=f"n{number}", started=number, arguments=arguments)
    return tmp_path


def test_the_table_has_only_the_arguments_that_differ(sweep):
    recorded(sweep / "old", attempt(1, 2), name="old", started=9)
    assert [line.split()[:8] for line in observatory("list", sweep).stdout.splitlines()] == [
        ["name", "status", "step", "loss", "samples/s", "learning_rate", "peft.r", "verdict"],
        ["n0", "failed", "4", "0.25", "4", "0.1", "8", "Failed"],
        ["n1", "finished", "5", "0.2", "4", "0.01", "16", "Finished,"],
        ["old", "finished", "2", "0.5", "4", "-", "-", "Finished,"],
    ]


def test_json_has_all_arguments(sweep):
    runs = json.loads(observatory("list", sweep, "--json").stdout)
    assert [(run["arguments"]["learning_rate"], run["arguments"]["seed"]) for run in runs] == [(0.1, 1), (0.01, 1)]


def test_compare_shows_them_too(sweep):
    text = comparison.render(*(Record(sweep / name).summary() for name in ("out0", "out1")))
    assert text.endswith("\n\nlearning_rate: 0.1 -> 0.01\npeft.r: 8 -> 16")


def test_long_paths_show_where_they_differ_and_no_value_breaks_a_line(tmp_path):
    for name in ("small", "large"):
        arguments = {"model": f"/{'shared/' * 12}{name}", "note": f"\x1b[2J\n{name}"}
        recorded(tmp_path / name, attempt(1, 2), started=len(name), arguments=arguments)
    text = table.render(list_runs(tmp_path))
    assert ("/small" in text, "/large" in text, "\x1b" in text, text.count("\n")) == (True, True, False, 2)


def test_an_evaluation_after_training_has_a_row_only_if_it_has_something_to_tell(tmp_path):
    end = RunEnd(1.0, "finished")
    recorded(tmp_path / "train", attempt(1, 2))
    recorded(tmp_path / "quiet", [end], kind="evaluate", started=1)
    recorded(tmp_path / "warned", [Finding("mine"), end], kind="evaluate", started=2)
    recorded(tmp_path / "alone", [end], kind="evaluate", started=3, pid=2)
    assert [row["run"] for row in list_runs(tmp_path)] == ["train", "warned", "alone"]


def test_a_resumed_job_is_one_row_and_branches_from_one_checkpoint_are_several(tmp_path):
    recorded(tmp_path / "killed", attempt(1, 12, status="killed"))
    recorded(tmp_path / "branch", attempt(11, 20), started=50)
    assert [row["attempts"] for row in list_runs(tmp_path / "branch")] == [["killed", "branch"]]
    recorded(tmp_path / "other", attempt(11, 20), started=90)
    assert [row["run"] for row in list_runs(tmp_path)] == ["branch", "other"]


def test_a_record_that_cannot_be_read_has_a_row_that_says_why(sweep):
    (recorded(sweep / "20260101-120000-train-c633ab", []) / "rank-0.jsonl").write_bytes(bytes(99))
    rows = list_runs(sweep)
    assert [row["status"] for row in rows] == ["failed", "finished", "unreadable"]
    assert "all zeros" in table.render(rows)


def test_a_long_record_is_read_once_and_again_when_it_has_grown(tmp_path):
    folder = recorded(tmp_path / "run", attempt(1, 400))
    [first], file = list_runs(tmp_path), folder / "rank-0.jsonl"
    file.write_text(file.read_text().replace('"loss":0.0025}', '"loss":0.0099}'))  # which only a reading would show
    assert list_runs(tmp_path) == [first]
    file.write_text(file.read_text() + encode(Finding("late")) + "\n")
    assert [(row["loss"], row["faults"]) for row in list_runs(tmp_path)] == [(0.0099, ["late"])]


@pytest.mark.parametrize(("old", "new"), [('"finished"', "7"), ("}", ""), ('"brief"', '"other"')])
def test_damaged_figures_are_made_again(old, new, tmp_path):
    file = recorded(tmp_path / "run", attempt(1, 400)) / brief.FILE
    rows = list_runs(tmp_path)
    file.write_text(file.read_text().replace(old, new))
    assert list_runs(tmp_path) == rows


def test_a_live_run_is_never_kept_and_an_earlier_attempt_may_arrive_later(tmp_path):
    live = recorded(tmp_path / "runs/live", attempt(1, 400)[:-1], name="live")
    recorded(tmp_path / "runs/second", attempt(11, 400), started=50)
    assert [row["attempts"] for row in list_runs(tmp_path / "runs")] == [["live"], ["second"]]
    shutil.move(recorded(tmp_path / "first", attempt(1, 12, status="killed")), tmp_path / "runs")
    assert [row["attempts"] for row in list_runs(tmp_path / "runs")] == [["live"], ["first", "second"]]
    assert not (live / brief.FILE).exists()


def test_several_processes_give_the_same_rows(sweep, monkeypatch):
    alone = list_runs(sweep)
    monkeypatch.setattr(listing, "_WORTH_PROCESSES", 0)
    assert list_runs(sweep) == alone


def test_a_long_run_leaves_the_row_that_reading_it_gives(tmp_path):
    toys.trained(toys.Toy(toys.nan_at(3)), toys.rows(400), num_train_epochs=1)
    [file] = tmp_path.glob(f"records/*/{brief.FILE}")
    written = file.read_text()
    [left] = list_runs(tmp_path / "records")
    assert file.read_text() == written
    file.unlink()
    [read] = list_runs(tmp_path / "records")
    assert [left[key] for key in ("status", "global_step", "attempts")] == ["finished", 200, read["attempts"]]
    assert (left["loss"], "nonfinite-loss" in left["faults"]) == (pytest.approx(read["loss"]), True)
