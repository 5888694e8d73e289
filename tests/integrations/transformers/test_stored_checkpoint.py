"""Our file in a checkpoint, of format 1, must always open."""

import json
import shutil
from pathlib import Path

import pytest

from observatory import CheckpointError
from tests.integrations.transformers.test_resume import NoisyRows
from tests.support.toys import Toy, distance, stop_at, trained

STORED = Path(__file__).parents[2] / "fixtures/format-1/observatory_state.json"


def job(out, *callbacks, **options):
    """It stops in mid-pass on rows that draw random numbers, so that only our file makes the resume exact."""
    return trained(Toy(), NoisyRows(), *callbacks, out=out, num_train_epochs=2, **options)


def test_format_1_resumes_bit_for_bit(tmp_path):
    whole = job(tmp_path / "whole")
    job(tmp_path, stop_at(9))
    ours = tmp_path / "checkpoint-9/observatory_state.json"
    ours.unlink()
    assert distance(job(tmp_path, resume=True), whole) > 0
    shutil.copy(STORED, ours)
    assert distance(job(tmp_path, resume=True), whole) == 0
    ours.write_text(json.dumps(json.loads(STORED.read_text()) | {"format": 2}))
    with pytest.raises(CheckpointError, match="has format 2"):
        job(tmp_path, resume=True)
