"""A steady step waits for the device as often as stock's, or once more if its optimizer cannot be told to skip."""

import pytest
import torch

from tests.support import simdev
from tests.support.short_of_memory import LOOPS, in_torch
from tests.support.toys import Toy, distance, finding, report, rows
from tests.support.waits import FUSED, LAST, waits_a_step

pytestmark = pytest.mark.newest_only
CASES = [(loop, optimizer) for loop in LOOPS for optimizer in ("fused AdamW", "fused SGD with momentum", "AdamW")]


@pytest.mark.parametrize(("loop", "optimizer"), [*CASES, ("torch", "fused SGD"), ("torch", "fused Adagrad")])
def test_only_an_optimizer_that_cannot_be_told_to_skip_costs_a_wait(loop, optimizer):
    (stock, right), (ours, got) = (waits_a_step(LOOPS[loop], optimizer, ours) for ours in (False, {}))
    assert (ours - stock, distance(got, right)) == (optimizer not in FUSED, 0)
    assert (report()["steps"], report()["grad_norm"] > 0) == (LAST + 1, True)


@pytest.mark.parametrize("bad_step", [1, 3])
@pytest.mark.parametrize("optimizer", FUSED)
def test_a_skipped_step_is_as_if_its_batch_had_not_been(optimizer, bad_step):
    """The later steps show the optimizer's state too."""
    simdev.set_events(lag_ms=20)
    data = rows(5)
    right = in_torch(Toy(), data[: bad_step - 1] + data[bad_step:], 1, False, optimizer=FUSED[optimizer])
    data[bad_step - 1]["x"].fill_(torch.nan)
    assert distance(in_torch(Toy(), data, 1, {}, optimizer=FUSED[optimizer]), right) == 0
    assert (finding("nonfinite-gradients")["step"], report()["skipped_steps"]) == (bad_step, 1)
