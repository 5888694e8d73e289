"""Which run a path means, and which runs it resumed, among the other things that people keep in their folders."""

import io
import json
import os
from pathlib import Path

import pytest

from observatory import RecordError, show
from observatory.report.perfetto import write_trace
from observatory.report.reader import Record
from tests.support.records import written


def test_a_run_is_found_as_deep_as_sweeps_put_it(tmp_path):
    written(tmp_path / "smoke/_observatory", "old")
    written(tmp_path / "multirun/2026-01-01/12-00-00/0/model/_observatory", "new", started=2)
    for name in "abcdef":
        (tmp_path / name).symlink_to(tmp_path)
    assert Record(tmp_path).summary()["run"] == "new"


@pytest.mark.parametrize("place", [".", "predictions"])
@pytest.mark.parametrize("content", ["", '{"label": 1}\n'])
def test_a_users_file_named_like_ours_hides_no_run(place, content, tmp_path):
    written(tmp_path / "_observatory", "ours")
    (tmp_path / place).mkdir(exist_ok=True)
    (tmp_path / place / "rank-0.jsonl").write_text(content)
    assert Record(tmp_path).summary()["run"] == "ours"


def test_an_older_run_does_not_pass_for_a_newer_one_that_cannot_be_read(tmp_path):
    written(tmp_path, "old")
    (written(tmp_path, "20260101-120000-train-c633ab") / "rank-0.jsonl").write_text("")
    with pytest.raises(RecordError, match="do not begin as"):
        Record(tmp_path).summary()


@pytest.mark.parametrize("name", ["rank-0 (1).jsonl", "baseline.jsonl"])
def test_a_file_means_its_own_run(name, tmp_path):
    folder = written(tmp_path, "first")
    (written(tmp_path, "second", last=3) / "rank-0.jsonl").rename(folder / name)
    found = [Record(path).summary() for path in (folder, folder / "rank-0.jsonl", folder / name)]
    assert [(run["run"], run["steps"]) for run in found] == [("first", 10), ("first", 10), ("second", 3)]


def test_copies_from_mid_run_do_not_stand_in_for_the_record(tmp_path):
    file = written(tmp_path, "run") / "rank-0.jsonl"
    for number in range(20):
        file.with_name(f"rank-0 ({number}).jsonl").write_text("".join(file.read_text().splitlines(True)[:4]))
    write_trace(record := Record(tmp_path), trace := io.StringIO())
    steps = [event for event in json.loads(trace.getvalue())["traceEvents"] if event["name"] == "step"]
    assert (record.summary()["status"], len(steps)) == ("finished", 10)


def goodput(path):
    found = Record(Path(path)).summary()["goodput"]
    return found["restarts"], found["steps_redone"], round(found["kept_seconds"])


def test_the_earlier_runs_count_however_the_run_is_named(tmp_path, monkeypatch):
    written(tmp_path / "runs", "first", last=13, status="failed")
    folder = written(tmp_path / "runs", "second", started=2, first=11, last=20)
    (tmp_path / "latest").symlink_to(folder)
    monkeypatch.chdir(folder)
    assert {goodput(path) for path in (folder, ".", "rank-0.jsonl", tmp_path / "latest")} == {(1, 3, 20)}


def test_a_start_from_scratch_that_was_given_up_is_lost_time(tmp_path):
    written(tmp_path, "first", last=13, status="failed")
    written(tmp_path, "without the flag", started=2, last=2, status="failed")
    written(tmp_path, "resumed", started=3, first=11, last=20)
    assert goodput(tmp_path) == (2, 5, 20)


def test_a_copy_of_an_earlier_run_counts_once(tmp_path):
    written(tmp_path, "first", last=5, status="failed")
    written(tmp_path, "second", started=2, first=6, last=13, status="failed").rename(tmp_path / "backup")
    written(tmp_path, "second", started=2, first=6, last=13, status="failed")
    written(tmp_path, "third", started=3, first=11, last=20)
    assert goodput(tmp_path) == (2, 3, 20)


def test_a_notebook_takes_the_variable_as_it_was_typed(tmp_path):
    written(tmp_path, "run")
    os.environ["OBSERVATORY_DIR"] = f'"{tmp_path}"'
    assert show().summary["run"] == "run"


@pytest.mark.parametrize(("typed", "cause"), [("~nobody-here/out", "does not exist"), ("x" * 300, "too long")])
def test_a_path_that_cannot_be_is_named(typed, cause):
    with pytest.raises(RecordError, match=cause):
        show(typed)


def test_a_run_is_found_by_the_id_that_a_listing_prints(tmp_path, monkeypatch):
    written(tmp_path / "_observatory", older := "20260101-120000-train-c633ab")
    written(tmp_path / "_observatory", "20260101-130000-train-0f0f0f", started=2)
    monkeypatch.chdir(tmp_path)
    assert Record(Path(older)).summary()["run"] == older
    with pytest.raises(RecordError, match="does not exist"):
        Record(Path("20260101-140000-train-aaaaaa"))
