import random

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from observatory.snapshots.random_state import RandomState, capture_random

DRAWS = {
    "python": random.random,
    "python normal": lambda: random.gauss(0, 1),
    "numpy": np.random.random,
    "numpy normal": np.random.normal,
    "torch": lambda: torch.rand(()).item(),
    "torch normal": lambda: torch.randn(()).item(),
    "a whole round": lambda: (random.getrandbits(624 * 32), np.random.random(312), torch.rand(624)),
    "torch seed": lambda: torch.manual_seed(1),
    "seed": lambda: (random.seed(1), np.random.seed(1)),
}


@given(st.lists(st.sampled_from([*DRAWS, "capture", "restore"]), max_size=30))
def test_a_capture_is_never_stale(actions):
    earlier = capture_random()
    for action in actions:
        if action == "restore":
            earlier.restore()
        elif action in DRAWS:
            DRAWS[action]()
        else:
            earlier = capture_random()
            real = RandomState(random.getstate(), np.random.get_state(), torch.get_rng_state())
            assert earlier.to_json() == real.to_json()


def test_another_bit_generator_is_noticed_at_once():
    np.random.seed(0)
    before, _ = np.random.get_bit_generator(), capture_random()
    try:
        np.random.set_bit_generator(np.random.MT19937(1))
        assert (capture_random().numpy[1] == np.random.get_state()[1]).all()
    finally:
        np.random.set_bit_generator(before)
