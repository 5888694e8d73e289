"""Snapshots of the global generators within each step, at a cost that a very short step can bear."""

from time import perf_counter

import numpy as np
import torch

from observatory.snapshots.random_state import RandomState, capture_random, device_state

_LONGEST_GAP = 0.02  # seconds


class StepRandom:
    """Python's and NumPy's states are slow to read, so until one has moved, quick steps read them only now and then."""

    def __init__(self) -> None:
        self._first = capture_random()
        self._has_moved, self._reads, self._next_reading = False, True, 0.0

    def start_step(self, reads: bool) -> None:
        now = perf_counter()
        self._reads = reads or self._has_moved or now >= self._next_reading
        if self._reads:
            self._next_reading = now + _LONGEST_GAP

    def capture(self, device: torch.device | None = None) -> RandomState:
        if not self._reads:
            return RandomState(self._first.python, self._first.numpy, torch.get_rng_state(), device_state(device))
        state = capture_random(device)
        self._has_moved = self._has_moved or not self._is_known(state)
        return state

    def has_missed_a_draw(self) -> bool:
        """Whether the snapshots of this step may be out of date."""
        if self._reads or self._is_known(capture_random()):
            return False
        self._has_moved = True
        return True

    def _is_known(self, state: RandomState) -> bool:
        """Any other than NumPy's default generator has a dict for its state, and is taken to be in use."""
        now, known = state.numpy, self._first.numpy
        if not (isinstance(now, tuple) and isinstance(known, tuple)):
            return False
        return state.python == self._first.python and now[2:] == known[2:] and np.array_equal(now[1], known[1])
