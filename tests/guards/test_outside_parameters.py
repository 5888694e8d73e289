"""Parameters that take a gradient and are no part of the model, such as those of a loss."""

import pytest
import torch
from transformers import Trainer, TrainerCallback

from tests.memory.test_own_steps import NAN, failing_in_call
from tests.support.toys import Toy, distance, finding, findings, rows, trained, trainer, warnings, weights

CODE = "gradient-never-cleared"


def with_a_learned_scale(*callbacks, inside=False, spoil=None, in_calls=None, trainings=1, **options):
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
    plan = {"init": {"optimizers": (optimizer, None)}, "max_grad_norm": 0.0, "lr_scheduler_type": "constant"} | options
    built = trainer(model, rows(24), *callbacks, **plan)
    for _ in range(trainings):
        built.train()
    return weights(built) | {"scale": scale.detach()}


def at(event, act):
    return type("Acting", (TrainerCallback,), {event: lambda *_, optimizer, **__: (act(optimizer), None)[1]})()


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


class Gathering(TrainerCallback):
    """Applies the gradient of four steps, and clears it."""

    def on_step_end(self, args, state, control, optimizer, **kwargs):
        if state.global_step % 4 == 0:
            scale = optimizer.param_groups[0]["params"][-1]
            scale.data -= 0.01 * scale.grad
            scale.grad = None


class GatheringTrainer(Trainer):
    def training_step(self, *args):
        if self.state.global_step:
            Gathering().on_step_end(self.args, self.state, self.control, self.optimizer)
        return super().training_step(*args)


@pytest.mark.parametrize(("callbacks", "options"), [([Gathering()], {}), ([], {"kind": GatheringTrainer})])
def test_a_gradient_that_the_script_gathers_is_kept(callbacks, options):
    stock = with_a_learned_scale(*callbacks, ours=False, **options)
    assert (distance(with_a_learned_scale(*callbacks, **options), stock), warnings()) == (0, [])


def test_a_gradient_that_the_optimizer_does_not_apply_is_kept():
    def run(ours):
        scale = torch.nn.Parameter(torch.ones(()))
        model = Toy(lambda model, x, loss: loss * scale)
        optimizer = torch.optim.SGD([{"params": model.parameters()}, {"params": [scale], "lr": 0}], lr=0.1)
        trained(model, rows(8), init={"optimizers": (optimizer, None)}, ours=ours)
        return scale.grad

    assert (run(False) == run(True), warnings()) == (True, [])


@pytest.mark.parametrize(("steps", "named_at"), [(12, 12), (70, 51)])
def test_it_is_only_named_where_a_callback_could_be_gathering_it(steps, named_at):
    callback = at("on_step_end", lambda optimizer: None)
    stock = with_a_learned_scale(callback, ours=False, max_steps=steps)
    assert distance(with_a_learned_scale(callback, max_steps=steps), stock) == 0
    assert (finding(CODE)["step"], "Acting.on_step_end may gather" in finding(CODE)["action"]) == (named_at, True)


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
    stock = with_a_learned_scale(at(event, clear), ours=False)
    assert (distance(with_a_learned_scale(at(event, clear)), stock), warnings()) == (0, [])


def seed_through_data(optimizer):
    if (scale := optimizer.param_groups[0]["params"][-1]).grad is not None:
        scale.grad.data.copy_(0.1 * scale.data)


@pytest.mark.parametrize("seed", [begin_with_a_penalty, seed_through_data])
def test_a_gradient_that_a_callback_begins_the_step_with_is_kept(seed):
    callback = at("on_step_begin", seed)
    stock = with_a_learned_scale(callback, ours=False)
    assert (distance(with_a_learned_scale(callback), stock), warnings()) == (0, [])


def copy_in(scale):
    scale.grad = torch.zeros(()) if scale.grad is None else scale.grad
    [gradient] = torch.autograd.grad(scale.square(), scale)
    scale.grad.copy_(gradient)


def assign(scale):
    [scale.grad] = torch.autograd.grad(scale.square(), scale)


@pytest.mark.parametrize(("overwrite", "in_calls"), [(copy_in, ()), (assign, ()), (assign, None)])
def test_a_script_that_overwrites_the_gradient_is_left_alone(overwrite, in_calls):
    callback = at("on_pre_optimizer_step", lambda optimizer: overwrite(optimizer.param_groups[0]["params"][-1]))
    stock = with_a_learned_scale(callback, ours=False, in_calls=in_calls)
    assert (distance(with_a_learned_scale(callback, in_calls=in_calls), stock), warnings()) == (0, [])


class Joining(TrainerCallback):
    def on_init_end(self, *args, optimizer, **kwargs):
        self.scale = optimizer.param_groups[0]["params"].pop()

    def on_train_begin(self, *args, optimizer, **kwargs):
        optimizer.param_groups[0]["params"].append(self.scale)


@pytest.mark.parametrize(("callbacks", "options"), [([Joining()], {}), ([], {"trainings": 2})])
def test_it_is_cleared_for_a_late_parameter_and_for_the_next_training(callbacks, options):
    right = with_a_learned_scale(*callbacks, inside=True, ours=False, **options)
    assert distance(with_a_learned_scale(*callbacks, ours=False, **options), right) > 1e-3
    assert distance(with_a_learned_scale(*callbacks, **options), right) == 0


def test_it_is_cleared_after_the_loss_has_moved_its_parameter():
    def run(**options):
        held = []
        holding = at("on_train_begin", lambda optimizer: held.append(optimizer.param_groups[0]["params"][-1]))

        def move(model, x, loss):
            held[0].data = held[0].data.double()  # as Module.to() does
            return loss * held[0]

        return with_a_learned_scale(holding, spoil=move, in_calls=(), **options)

    assert distance(run(), run(inside=True, ours=False)) == 0


def with_a_head(head, term, *callbacks, **options):
    model = Toy(lambda model, x, loss: loss + term(head, x))
    optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.01)
    trained(model, rows(24), *callbacks, init={"optimizers": (optimizer, None)}, max_grad_norm=0.0, **options)
    return weights(head)


@pytest.mark.parametrize(
    ("build", "term"),
    [
        (lambda: torch.nn.LazyLinear(1), lambda head, x: head(x / 100).square().mean()),
        (
            lambda: torch.nn.ParameterList([torch.ones(()) for _ in range(3)]),
            lambda head, x: (torch.stack(list(head)).square() * torch.arange(3)).sum(),
        ),
    ],
    ids=["lazy", "gradients that share their memory"],
)
def test_it_is_cleared_for_other_kinds_of_parameter(build, term):
    right = with_a_head(build(), term, at("on_step_end", lambda optimizer: optimizer.zero_grad()), ours=False)
    assert (distance(with_a_head(build(), term), right), warnings()) == (0, [CODE])


def with_centers(*failing, used_from=0, kind=torch.nn.Parameter, **options):
    """They have an optimizer of their own. A window has three batches."""
    centers, fail = kind(torch.ones(1)).requires_grad_(), failing_in_call(*failing)
    optimizer = torch.optim.SGD([centers], lr=0.1)

    def with_a_center_loss(model, x, loss):
        loss = fail(model, x, loss)
        return loss + (model.hidden.bias - centers).square().mean() if x[0, 0] % 6 >= 2 * used_from else loss

    stepping = at("on_step_end", lambda _: (optimizer.step(), optimizer.zero_grad(set_to_none=False)))
    return trained(Toy(with_a_center_loss), rows(24), stepping, accumulate=3, kind=InOrder, **options)


class InOrder(Trainer):
    def _get_train_sampler(self, *dataset):
        return range(len(self.train_dataset))


@pytest.mark.parametrize(
    ("failing", "options", "exact"),
    [
        (4, {}, True),
        (5, {}, False),
        (5, {"used_from": 1}, True),
        (6, {"used_from": 1}, False),
        (5, {"kind": torch.Tensor}, False),
    ],
)
def test_a_replay_that_gives_such_a_parameter_a_gradient_twice_is_called_inexact(failing, options, exact):
    right, replayed = with_centers(ours=False, **options), with_centers(failing, **options)
    assert (distance(replayed, right) == 0, finding("oom-recovered")["evidence"]["exact"]) == (exact, exact)


def test_that_does_not_end_an_exact_run_since_nothing_may_update_it():
    """As with a teacher that is not under no_grad()."""
    teacher, fail = torch.nn.Linear(1, 1), failing_in_call(2, 4)

    def distil(model, x, loss):
        return fail(model, x, loss) + (model.head.bias - teacher(x / 100)).square().mean()

    model = Toy(distil)
    model.dropout = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(4, 4)) for _ in range(2)))
    assert trained(model, rows(8), accumulate=2, ours={"exact": True}).state.global_step == 2
    assert finding("oom-recovered")["evidence"]["remedies"] == ["checkpointing"]
