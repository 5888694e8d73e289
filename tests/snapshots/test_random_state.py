import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from observatory.engine import steps as engine_steps
from observatory.snapshots.random_state import RandomState, capture_random
from tests.memory.test_own_steps import failing_in_call
from tests.support.toys import AfterStep, Toy, distance, finding, rows, trained

DRAWS = {
    "python": random.random,
    "python normal": lambda: random.gauss(0, 1),
    "numpy": np.random.random,
    "numpy normal": np.random.normal,
    "torch": lambda: torch.rand(()).item(),
    "torch normal": lambda: torch.randn(()).item(),
}


draws = st.lists(st.sampled_from(list(DRAWS)), max_size=8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bit_generator", [np.random.MT19937, np.random.PCG64])
@settings(max_examples=30, deadline=None)
@given(before=draws, after=draws)
def test_a_restored_state_gives_the_same_draws_also_after_json(bit_generator, before, after):
    default = np.random.get_bit_generator()
    np.random.set_bit_generator(bit_generator(1))
    try:
        for name in before:
            DRAWS[name]()
        state = capture_random()
        expected = [DRAWS[name]() for name in after]
        for snapshot in (state, state, RandomState.from_json(json.loads(json.dumps(state.to_json())))):
            snapshot.restore()
            assert [DRAWS[name]() for name in after] == expected
    finally:
        np.random.set_bit_generator(default)


class Drawing(torch.nn.Module):
    """It draws in each forward pass once `draws` is set."""

    def __init__(self, draw):
        super().__init__()
        self.draw, self.draws = draw, False

    def forward(self, hidden):
        return hidden * self.draw() if self.draws else hidden


def drawing_from(step, draw, failing):
    model = Toy(failing_in_call(failing))
    model.dropout = Drawing(DRAWS[draw])
    begins = AfterStep(lambda done, control: setattr(model.dropout, "draws", done + 1 >= step))
    return trained(model, rows(206), begins)


@pytest.mark.parametrize("draw", ["python", "numpy", "numpy normal"])
@pytest.mark.parametrize("first_draw", [2, 100], ids=["used early", "first used just before"])
def test_a_replay_rewinds_a_generator_between_sampled_steps(monkeypatch, draw, first_draw):
    monkeypatch.setattr(engine_steps, "_LONGEST_GAP", 1e9)
    monkeypatch.setattr(engine_steps, "_FIRST_STEPS", 4)
    right, ours = (drawing_from(first_draw, draw, failing) for failing in (None, 102))
    assert (distance(ours, right), finding("oom-recovered")["evidence"]["exact"]) == (0, True)
