"""Layers that never train in a hand-written loop are named, and those that a script leaves alone on purpose are not."""

import copy
import gc
import weakref

import pytest
import torch
from accelerate import Accelerator
from torch import nn

from tests.support.scripts import installed
from tests.support.toys import finding, findings, warnings

pytestmark = [pytest.mark.newest_only, pytest.mark.usefixtures("uninstalled")]
HEAD, BODY = ["2.weight", "2.bias"], ["0.weight", "0.bias"]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def train(model, *optimizers, steps=60, backward=torch.Tensor.backward):
    for x in torch.utils.data.DataLoader(torch.randn(2 * steps, 4), 2):
        backward(model(x).square().mean())
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()


@pytest.mark.parametrize("steps", [5, 60])
@pytest.mark.parametrize("is_prepared", [False, True], ids=["torch", "Accelerate"])
def test_a_head_that_was_replaced_after_the_optimizer_was_built(is_prepared, steps):
    with installed():
        model, accelerator = network(), Accelerator() if is_prepared else None
        optimizer = torch.optim.AdamW(model.parameters())
        model[2] = nn.Linear(8, 2)
        train(*accelerator.prepare(model, optimizer) if is_prepared else (model, optimizer), steps=steps)
    assert (warnings(), finding("parameters-unchanged")["evidence"]["parameters"]) == (["parameters-unchanged"], HEAD)


def test_a_backbone_that_is_left_out_of_the_optimizer_is_only_noted():
    with installed():
        model = network()
        train(model, torch.optim.AdamW(model[2].parameters()))
    assert (warnings(), finding("parameters-unchanged")["evidence"]["parameters"]) == ([], BODY)


def test_a_layer_that_is_cut_off_from_the_loss():
    with installed():
        model = network()
        model[0].register_forward_hook(lambda module, inputs, output: output.detach())
        train(model, torch.optim.AdamW(model.parameters()))
    said = [(each["step"], each["severity"]) for each in findings("parameters-without-gradient")]
    assert sorted(said) == [(50, "info"), (60, "warning")]
    assert findings("parameters-without-gradient")[0]["evidence"]["parameters"] == BODY


@pytest.mark.parametrize("stage", ["no gradient", "no rate", "not in the optimizer"])
def test_what_trains_only_in_a_later_stage_is_no_warning(stage):
    with installed():
        model = network()
        model[0].requires_grad_(stage != "not in the optimizer")
        optimizer = torch.optim.AdamW(model[2:].parameters(), 0.0 if stage == "no rate" else 0.01)
        if stage != "not in the optimizer":
            optimizer.add_param_group({"params": model[0].parameters()})
        cut = model[0].register_forward_hook(lambda _, x, output: output.detach() if stage == "no gradient" else None)
        train(model, optimizer, steps=2)
        model.requires_grad_()
        train(model, optimizer, steps=70)
        cut.remove()
        if stage == "not in the optimizer":
            optimizer.add_param_group({"params": model[0].parameters()})
        for group in optimizer.param_groups:
            group["lr"] = 0.01
        train(model, optimizer, steps=5)
    assert warnings() == []


def test_weights_that_are_put_back_have_changed():
    with installed():
        first = copy.deepcopy((model := network()).state_dict())
        train(model, torch.optim.AdamW(model.parameters()), steps=10)
        model.load_state_dict(first)
    assert findings("parameters-unchanged") == []


def test_a_layer_that_is_taken_out_is_freed():
    with installed():
        model = network()
        train(model, torch.optim.AdamW(model.parameters()), steps=10)
        old, model[2] = weakref.ref(model[2].weight), nn.Linear(8, 2)
        train(model, torch.optim.AdamW(model.parameters()), steps=10)
        gc.collect()
        assert old() is None


def test_a_rate_of_zero():
    with installed():
        model = network()
        train(model, torch.optim.AdamW(model.parameters(), 0.0))
    assert warnings() == ["parameters-unchanged"]
    assert all("rate was 0" in each["message"] for each in findings("parameters-unchanged"))


@pytest.mark.parametrize("is_updated_by_hand", [False, True])
def test_a_loop_that_never_steps_its_optimizer(is_updated_by_hand):
    def backward(loss):
        loss.backward()
        for weight in model.parameters() if is_updated_by_hand else ():
            weight.data -= 0.1 * weight.grad

    with installed():
        model = network()
        forgotten = torch.optim.SGD(model.parameters(), 0.1)
        train(model, backward=backward)
        forgotten.zero_grad()
    assert warnings() == ([] if is_updated_by_hand else ["parameters-unchanged"])


def test_a_teacher_a_lazy_layer_and_a_critic_that_starts_late_are_quiet():
    class Distilled(nn.Module):
        def __init__(self):
            super().__init__()
            self.student, self.teacher = nn.LazyLinear(2), network()

        def forward(self, x):
            return self.student(x) - self.teacher(x).detach()

    with installed():
        model = Distilled()
        train(model, torch.optim.AdamW(model.student.parameters()))
    assert findings("parameters-without-gradient") + findings("parameters-unchanged") + findings("probe-failed") == []
    with installed():
        critic = copy.deepcopy(model := network())
        train(model, torch.optim.AdamW(model.parameters()), torch.optim.AdamW(critic.parameters()))
    assert findings("parameters-without-gradient") + findings("parameters-unchanged") == []
