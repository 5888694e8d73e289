"""The losses in slices, against transformers' and torch's own."""

import contextlib

import pytest
import torch
from torch import nn

from observatory.memory.gauges import Gauges
from observatory.memory.remedies.fused_loss import FusedLoss
from observatory.memory.remedies.sliced_loss import SlicedLoss
from tests.support.language_models import bart, decoder, gpt2, lora, t5
from tests.support.toys import text

GAUGES = Gauges(torch.device("cpu"), None, None)


@contextlib.contextmanager
def slicing():
    remedy = SlicedLoss(GAUGES, lambda: None)
    remedy.engage()
    try:
        yield remedy
    finally:
        remedy.close()


def loss_and_gradients(model, autocast=False, **more):
    torch.manual_seed(1)
    model.zero_grad()
    with torch.autocast("cpu", enabled=autocast):
        loss = model(**torch.utils.data.default_collate(text(3, 37)), **more).loss
    loss.backward()
    return [loss.detach(), *(weight.grad for weight in model.parameters() if weight.grad is not None)]


@pytest.mark.parametrize("make", [decoder, gpt2, t5, bart, lora])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_slices_give_the_loss_and_the_gradients_bit_for_bit(make, precision):
    model = make(1, 16, 1001).to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    right = loss_and_gradients(model, precision == "autocast")
    with slicing() as remedy:
        got = loss_and_gradients(model, precision == "autocast")
    assert remedy.seconds > 0
    torch.testing.assert_close(got, right, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "is_sliced"),
    [
        ({"reduction": "none"}, True),
        ({"reduction": "sum", "ignore_index": 3}, True),
        ({"label_smoothing": 0.1}, False),
        ({"weight": torch.arange(7.0)}, False),
    ],
)
def test_each_option_of_torchs_loss_holds_to_the_second_derivative(options, is_sliced):
    def derivatives():
        torch.manual_seed(0)
        logits = torch.randn(40, 7, requires_grad=True)
        loss = nn.CrossEntropyLoss(**options)(logits, torch.arange(40) % 7)
        (first,) = torch.autograd.grad(loss.sum(), logits, create_graph=True)
        return loss, first, torch.autograd.grad(first.square().sum(), logits)

    right = derivatives()
    with slicing() as remedy:
        torch.testing.assert_close(derivatives(), right, rtol=0, atol=1e-7)
    assert (remedy.seconds > 0) == is_sliced


@pytest.mark.parametrize("keep", [None, torch.Tensor.detach, torch.Tensor.untyped_storage])
def test_the_gradient_overwrites_only_logits_that_nobody_holds(keep):
    logits, addresses = torch.randn(40, 7, requires_grad=True) * 2, []
    logits.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    address, _kept = logits.data_ptr(), keep and keep(logits)
    with slicing():
        loss = nn.CrossEntropyLoss()(logits, torch.arange(40) % 7)
    del logits
    loss.backward(retain_graph=True)
    loss.backward()
    assert [each == address for each in addresses] == [False, keep is None]


@pytest.mark.parametrize("make", [decoder, gpt2, t5, lora, bart])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_loss_without_logits_only_rounds_differently_and_forms_those_that_are_read(make, autocast):
    model = make(1, 16, 1001)
    right, remedy = loss_and_gradients(model, autocast), FusedLoss(GAUGES, lambda: model, lambda _: None)
    with remedy.micro_batch():
        got = loss_and_gradients(model, autocast)
    assert remedy.were_read == (make is bart)
    for ours, stock in zip(got, right, strict=True):
        assert (ours - stock).norm() <= (2e-2 if autocast else 1e-5) * stock.norm() + 1e-8
