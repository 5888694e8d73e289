"""Paging goes by the names that the optimizers give their state."""

import inspect

import pytest
import torch
from transformers.optimization import Adafactor

from observatory.memory.remedies.paged_optimizer import _PAGEABLE, PagedOptimizer

MOST_STATE = {"amsgrad": True, "momentum": 0.9, "centered": True, "beta1": 0.9}


@pytest.mark.parametrize("kind", [*_PAGEABLE, Adafactor])
def test_all_of_an_optimizers_own_state_is_paged(kind):
    layer = torch.nn.Linear(3, 2)
    options = {name: value for name, value in MOST_STATE.items() if name in inspect.signature(kind).parameters}
    optimizer = kind(layer.parameters(), **options)
    layer(torch.ones(3)).sum().backward()
    optimizer.step()
    held = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    paging = PagedOptimizer(None, optimizer, torch.device("cpu"))
    assert paging.resting_bytes() == sum(tensor.nbytes for tensor in held if tensor.dim()) > 0
