"""Optimizers and weights of other libraries, of which little can be assumed."""

import pytest
import torch

from tests.support.toys import Toy, finding, llama, report, rows, text, trained


def lomo(spoil):
    return trained(Toy(spoil), rows(16), optim="lomo", batch=4, max_grad_norm=0)


def test_an_optimizer_that_drops_its_gradients_has_no_norm_and_no_reassurance():
    lomo(lambda model, x, loss: loss * float("nan") if model.seen else loss)
    assert (report()["grad_norm"], finding("nonfinite-loss")["action"]) == (None, "The update was not skipped.")


def test_it_is_not_advised_to_accumulate():
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        lomo(lambda model, x, loss: torch.empty(1 << 60, dtype=torch.uint8))
    assert finding("oom-fatal")["advice"] == "per_device_train_batch_size=2."


class AdamW(torch.optim.SGD):
    """Of the same name as torch's, as those of bitsandbytes and GaLore are."""


def test_the_state_of_a_foreign_adamw_is_not_guessed():
    trained(Toy(), rows(4), init={"optimizer_cls_and_kwargs": (AdamW, {"lr": 0.01})})
    assert report()["placement"]["optimizer_state"] is None


class Packed(torch.nn.Parameter):
    """As 4-bit weights are, when they are stored in floats."""


def test_packed_weights_give_no_mfu():
    model = llama()
    model.lm_head.weight = Packed(model.lm_head.weight.data, requires_grad=False)
    trained(model, text(8, 16), ours={"peak_flops": "1 TFLOPS"})
    assert report()["mfu"] is None
