"""The work of a step is counted here, not timed. benchmarks/ has the times."""

import sys

import torch

from tests.support.cli import ROOT
from tests.support.toys import AfterStep, Toy, rows, trained


def our_calls_in_the_quietest_step(layers):
    model, counts, package = Toy(), [], str(ROOT / "observatory")
    model.dropout = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layers)))

    def count(frame, event, argument):
        counts[-1] += event in ("call", "c_call") and frame.f_code.co_filename.startswith(package)

    def next_step(step, control):
        counts.append(0)
        sys.setprofile(count if 55 <= step < 62 else None)

    trained(model, rows(126), AfterStep(next_step))
    return min(counts[54:61])


def test_a_step_costs_the_same_at_any_number_of_layers():
    assert 0 < our_calls_in_the_quietest_step(1) == our_calls_in_the_quietest_step(32)
