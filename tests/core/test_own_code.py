import re

import pytest
import torch

from tests.support.any_loop import LOOPS
from tests.support.toys import Toy, report, rows, trained


def wrong_shapes(model, x, loss):
    return torch.nn.Linear(5, 7)(x)


@pytest.mark.newest_only
@pytest.mark.parametrize("loop", LOOPS)
def test_a_crash_inside_torch_names_the_users_line(loop):
    with pytest.raises(RuntimeError):
        loop(lambda step: step == 2 and wrong_shapes(None, torch.ones(1), None))
    line = wrong_shapes.__code__.co_firstlineno + 1
    assert report()["error"] == f"RuntimeError at test_own_code.py:{line} in wrong_shapes"


class Unreadable(list):
    def __getitem__(self, index):
        raise ValueError(f'a sample\n  File "{__file__}", line 1, in sample')


@pytest.mark.newest_only
def test_a_crash_in_a_loaders_worker_names_the_users_line():
    with pytest.raises(ValueError, match="a sample"):
        trained(Toy(), Unreadable(rows(4)), dataloader_num_workers=1)
    assert re.fullmatch(r"ValueError at test_own_code.py:\d+ in __getitem__", report()["error"])


def test_a_crash_in_library_code_alone_names_it_and_its_caller():
    with pytest.raises(RuntimeError):
        trained(torch.nn.Linear(5, 7), [{"input": torch.ones(1)}])
    assert re.fullmatch(
        r"RuntimeError at linear.py:\d+ in forward, called from toys.py:\d+ in trained", report()["error"]
    )
