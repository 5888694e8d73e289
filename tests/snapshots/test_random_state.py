import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from observatory.snapshots.random_state import RandomState, capture_random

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
