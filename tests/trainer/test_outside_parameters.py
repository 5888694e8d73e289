"""Parameters that take a gradient and are no part of the model, such as those of a loss."""

import pytest
import torch
from transformers import TrainerCallback

from tests.support.toys import Toy, distance, finding, findings, rows, trained, trainer, warnings, weights
from tests.trainer.test_own_steps import NAN, failing_in_call

CODE = "gradient-never-cleared"


def with_a_learned_scale(*callbacks, inside=False, spoil=None, in_calls=None, **options):
    """The Trainer's optimizer holds the scale, which the loss uses in all calls or in these."""
    scale, calls = torch.nn.Parameter(torch.tensor(0.5)), []

    def scaled(model, x, loss):
        calls.append(1)
        loss = loss * torch.exp(-scale) + scale if in_calls is None or len(calls) in in_calls else loss
        return spoil(model, x, loss) if spoil else loss

    model = Toy(scaled)
    optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.01)
    if inside:
        model.scale = scale
    plan = {"init": {"optimizers": (optimizer, None)}, "max_grad_norm": 0.0} | options
    return weights(trained(model, rows(24), *callbacks, **plan)) | {"scale": scale.detach()}


def nan_in_the_first_call():
    calls = []
    return lambda model, x, loss: (calls.append(1), loss * NAN if len(calls) == 1 else loss)[1]


@pytest.mark.parametrize("options", [{}, {"accumulate": 3}, {"in_calls": (1, 2, 5)}, {"max_steps": 70}])
def test_a_gradient_that_trainer_never_clears_is_cleared(options):
    right = with_a_learned_scale(inside=True, ours=False, **options)
    assert distance(with_a_learned_scale(ours=False, **options), right) > 1e-3
    assert distance(with_a_learned_scale(**options), right) == 0
    assert (finding(CODE)["step"], finding(CODE)["evidence"]["shape"]) == (2, [])


def test_it_is_cleared_in_steps_that_do_not_use_the_parameter():
    right = with_a_learned_scale(inside=True, ours=False, in_calls=(1, 4))
    assert distance(with_a_learned_scale(in_calls=(1, 4)), right) == 0


def test_the_nan_of_a_skipped_update_does_not_stay_in_it():
    right = with_a_learned_scale(inside=True, spoil=nan_in_the_first_call())
    assert distance(with_a_learned_scale(spoil=nan_in_the_first_call()), right) == 0


def test_a_replay_does_not_hide_it():
    right = with_a_learned_scale(inside=True, ours=False)
    assert distance(with_a_learned_scale(spoil=failing_in_call(2)), right) == 0


@pytest.mark.parametrize("ours", [{"mode": "watch"}, {"disable": "stale-gradients"}])
def test_it_is_only_named_where_it_may_not_be_cleared(ours):
    stock = with_a_learned_scale(ours=False)
    assert distance(with_a_learned_scale(ours=ours), stock) == 0
    assert len(findings(CODE)) == 1


def clear_through_data(optimizer):
    if (gradient := optimizer.param_groups[0]["params"][-1].grad) is not None:
        gradient.data.zero_()


def begin_with_a_penalty(optimizer):
    optimizer.zero_grad()
    optimizer.param_groups[0]["params"][-1].square().backward()


@pytest.mark.parametrize("event", ["on_step_end", "on_step_begin"])
@pytest.mark.parametrize("clear", [lambda optimizer: optimizer.zero_grad(), clear_through_data])
def test_a_script_that_clears_it_is_left_alone(event, clear):
    callback = type("Clearing", (TrainerCallback,), {event: lambda *_, optimizer, **__: clear(optimizer)})
    stock = with_a_learned_scale(callback(), ours=False)
    assert (distance(with_a_learned_scale(callback()), stock), warnings()) == (0, [])


def test_a_gradient_that_a_callback_begins_the_step_with_is_kept():
    class Penalty(TrainerCallback):
        def on_step_begin(self, *args, optimizer, **kwargs):
            begin_with_a_penalty(optimizer)

    stock = with_a_learned_scale(Penalty(), ours=False)
    assert (distance(with_a_learned_scale(Penalty()), stock), warnings()) == (0, [])


def with_centers(failing, **options):
    """They have an optimizer of their own."""
    centers = torch.nn.Parameter(torch.ones(1))
    optimizer, fail = torch.optim.SGD([centers], lr=0.1), failing_in_call(failing)

    class Stepping(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    model = Toy(lambda model, x, loss: fail(model, x, loss + (model.hidden.bias - centers).square().mean()))
    built = trainer(model, rows(16), Stepping(), accumulate=2, **options)
    built.train()
    return built


@pytest.mark.parametrize(("failing", "exact"), [(3, True), (4, False)])
def test_a_replay_that_gives_such_a_parameter_a_gradient_twice_is_called_inexact(failing, exact):
    right = with_centers(None, ours=False)
    assert (distance(with_centers(failing), right) == 0, finding("oom-recovered")["evidence"]["exact"]) == (exact,) * 2
