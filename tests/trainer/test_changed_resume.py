"""A resume in a run that is not quite the checkpoint's is right, or says what it is not."""

import datasets
import pytest

from tests.support.toys import (
    Toy,
    finding,
    stop_at,
    trained,
)
from tests.trainer.test_resume import StatefulStream


def doubt():
    found = finding("resume-misplaced")
    assert not found["evidence"]["exact"]
    return found["action"]


def hub_rows(shards=10):
    data = datasets.Dataset.from_list([{"x": [float(i)], "labels": [0.0]} for i in range(40)])
    return data.to_iterable_dataset(num_shards=shards)


@pytest.mark.parametrize(
    "stream",
    [lambda: hub_rows().filter(lambda row: True), lambda: hub_rows(shards=2), lambda: StatefulStream(40)],
    ids=["filtered", "in other shards", "of another class"],
)
def test_a_streams_state_is_not_loaded_into_another_stream(tmp_path, stream):
    trained(Toy(), hub_rows(), stop_at(3), out=tmp_path, max_steps=5)
    assert trained(Toy(), stream(), out=tmp_path, resume=True, max_steps=5).model.seen == [6, 7, 8, 9]
    assert "the data was" in doubt()
