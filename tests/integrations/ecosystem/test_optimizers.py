"""Optimizers and weights of other libraries, of which little can be assumed."""

import torch

from tests.support.toys import Toy, llama, report, rows, text, trained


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
