"""The figures and the verdict of `compare`."""

import pytest

from observatory.report import comparison
from observatory.report.reader import Record
from tests.support.records import written


@pytest.fixture
def run(tmp_path):
    return lambda name, **figures: Record(written(tmp_path, name, **figures)).summary()


@pytest.mark.parametrize(
    ("name", "before", "after", "shown"),
    [
        ("eval_sentiment_accuracy", 0.5, 0.75, ["0.5", "0.75", "+50.0%"]),
        ("eval_reward", -2.0, -1.0, ["-2", "-1", "+50.0%"]),
        ("eval_loss", 2.0, float("nan"), ["2", "nan"]),
        ("eval_rewards/chosen_over_rejected_by_second", 1.0, 2.0, ["1", "2", "+100.0%"]),
    ],
)
def test_a_users_metric_is_shown_as_the_number_it_is(name, before, after, shown, run):
    lines = comparison.render(run("a", metrics={name: before}), run("b", metrics={name: after})).splitlines()
    assert [line.split()[1:] for line in lines if line.startswith(name)] == [shown]
    assert len({len(line) for line in lines[3:]}) == 1


def test_one_nodes_files_give_the_speed_of_the_whole_job(run):
    one_node, two_nodes = run("a"), run("b", seconds=1.1, world_size=2)
    assert comparison.regressions(one_node, two_nodes, 0.05) == []
    assert comparison.regressions(two_nodes, one_node, 0.05) == ["time per sample grew by 81.8%"]


def test_a_run_that_is_given_twice_passes_the_gate_and_is_named(run):
    only = run("a")
    assert comparison.regressions(only, only, 0.05) == []
    assert ["the same run" in comparison.render(only, other) for other in (only, run("b"))] == [True, False]
