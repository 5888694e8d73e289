"""A resume that takes an earlier run's checkpoint is named, and no other is."""

import os

import pytest

from tests.support.toys import Toy, finding, findings, rows, stop_at, trained, warnings

CODE = "checkpoint-of-another-run"


def run(out, last=None, **options):
    return trained(Toy(), rows(24), *[stop_at(last)] * bool(last), out=out, max_steps=12, **options)


@pytest.mark.parametrize(
    "second", [{}, {"save_total_limit": 1}, {"ours": False, "logging_steps": 2}], ids=["ours", "rotated", "stock"]
)
def test_the_highest_checkpoint_is_named_if_it_is_not_the_last(second, tmp_path):
    run(tmp_path, 8, ours=False)
    run(tmp_path, 4, **second)
    takes_the_earlier = (tmp_path / "checkpoint-8").exists()
    assert len(run(tmp_path, resume=True).model.seen) == (8 if takes_the_earlier else 16)
    assert [found["evidence"]["saved_later"] for found in findings(CODE)] == ["checkpoint-4"] * takes_the_earlier


@pytest.mark.newest_only
def test_a_path_may_be_meant(tmp_path):
    run(tmp_path, 8), run(tmp_path, 4)
    run(tmp_path, resume=tmp_path / "checkpoint-8")
    assert (finding(CODE)["severity"], warnings()) == ("info", [])


@pytest.mark.newest_only
@pytest.mark.parametrize("ours", [False, True])
def test_a_checkpoint_that_the_later_run_has_written_over_is_its_own(ours, tmp_path):
    run(tmp_path, 8), run(tmp_path, 4)
    run(tmp_path, 8, resume=tmp_path / "checkpoint-4", ours=ours)
    assert bool(list(tmp_path.glob("*.json"))) != ours
    run(tmp_path, resume=True)
    assert not findings(CODE)


def test_a_copied_folder_of_a_run_whose_arguments_changed_is_its_own(tmp_path):
    run(tmp_path, 4, logging_steps=1)
    run(tmp_path, 8, resume=True, logging_steps=2, seed=1)
    for file in (tmp_path / "checkpoint-8").iterdir():
        os.utime(file, (1, 1))
    run(tmp_path, resume=True)
    assert not findings(CODE)
