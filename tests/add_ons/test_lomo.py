"""An optimizer that updates in the backward pass."""

import pytest
import torch

from tests.support.toys import Toy, finding, report, rows, trained


def lomo(spoil):
    return trained(Toy(spoil), rows(16), optim="lomo", batch=4, max_grad_norm=0)


def test_an_optimizer_that_drops_its_gradients_has_no_norm_and_no_reassurance():
    lomo(lambda model, x, loss: loss * float("nan") if model.seen else loss)
    assert (report()["grad_norm"], finding("nonfinite-loss")["action"]) == (None, "The update was not skipped.")


def test_it_is_not_advised_to_accumulate():
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        lomo(lambda model, x, loss: torch.empty(1 << 60, dtype=torch.uint8))
    assert finding("oom-fatal")["advice"] == "per_device_train_batch_size=2."
