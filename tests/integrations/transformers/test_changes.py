"""What a script swaps or adds in mid-run is guarded as if it had been there from the start."""

import weakref

import pytest
import torch
from transformers import Trainer, TrainerCallback

from observatory.engine import steps as engine_steps
from tests.guards.test_updates import is_finite
from tests.memory.test_own_steps import failing_in_call
from tests.support.toys import (
    Stream,
    Toy,
    distance,
    finding,
    recorded,
    rows,
    trained,
    trainer,
    warnings,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*optimizer.step")
NAN = float("nan")
STEP = 12  # of the change


@pytest.fixture(autouse=True)
def few_sampled_steps(monkeypatch):
    monkeypatch.setattr(engine_steps, "_LONGEST_GAP", 1e9)
    monkeypatch.setattr(engine_steps, "_FIRST_STEPS", 2)


def callback(event, action, step=None):
    """It calls `action()` at that event of that step, or of every step."""

    def handler(self, args, state, control, **kwargs):
        if step in (None, state.global_step + 1):
            action()

    return type("Acting", (TrainerCallback,), {event: handler})()


def changing(model, event, change, **options):
    """A Trainer that calls `change(trainer)` in STEP, or for on_step_end just before it."""

    class Changing(Trainer):
        def training_step(self, *args):
            if self.state.global_step + 1 == STEP:
                change(self)
            return super().training_step(*args)

    options = {"max_steps": STEP + 2} | options
    if event == "training_step":
        return trainer(model, rows(200), kind=Changing, **options)
    built = trainer(model, rows(200), callback(event, lambda: change(built), STEP), **options)
    return built


def change_and_fail(weight):
    weight.data.add_(1)
    torch.empty(1 << 60, dtype=torch.uint8)


class Breaking(torch.optim.SGD):
    def step(self, closure=None):
        change_and_fail(self.param_groups[0]["params"][0])


def swap(place, kind=torch.optim.SGD, **options):
    def change(built):
        groups = [{"params": group["params"]} for group in built.optimizer.param_groups]  # as the scheduler expects
        place(built).optimizer = kind(groups, lr=0.125, **options)

    return change


EVENTS = ["on_step_end", "on_step_begin", "training_step", "on_substep_end", "on_pre_optimizer_step"]
PLACES = {"the Trainer's": lambda built: built, "the one in accelerate's wrapper": lambda built: built.optimizer}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.thinned
def test_a_swapped_optimizer_is_measured_from_its_first_step(event, place):
    ours, stock = (changing(Toy(), event, swap(PLACES[place]), accumulate=2, ours=ours) for ours in (True, False))
    ours.train(), stock.train()
    assert [step["lr"] for step in recorded("step")].index(0.125) == STEP - 1
    assert distance(ours, stock) == 0


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.thinned
def test_half_an_update_of_a_swapped_optimizer_is_not_saved(tmp_path, event, place):
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        changing(Toy(), event, swap(PLACES[place], Breaking), accumulate=2, out=tmp_path).train()
    assert "No checkpoint was saved" in finding("oom-fatal")["action"]
    assert not list(tmp_path.glob("checkpoint-*"))


class Wrapper:
    """As Lookahead, but with no `state`. It calls `before()` ahead of the step, which it has kept."""

    def __init__(self, inner, before=tuple):
        self.inner, self.inner_step, self.param_groups, self.before = inner, inner.step, inner.param_groups, before

    def step(self, closure=None):
        self.before()
        self.inner_step()


def wrap(place, kind=Wrapper, **options):
    return lambda built: setattr(place(built), "optimizer", kind(place(built).optimizer, **options))


def behind_a_closure(inner):
    return type("Hiding", (), {"step": lambda self, closure=None: inner.step(), "param_groups": inner.param_groups})()


@pytest.mark.parametrize("kind", [Wrapper, behind_a_closure])
@pytest.mark.parametrize("place", PLACES)
def test_a_step_is_still_replayed_once_the_optimizer_is_wrapped(place, kind):
    ours = changing(Toy(failing_in_call(STEP + 1)), "on_step_end", wrap(PLACES[place], kind))
    stock = changing(Toy(), "on_step_end", wrap(PLACES[place], kind), ours=False)
    ours.train(), stock.train()
    assert (distance(ours, stock), warnings()) == (0, ["oom-recovered"])


@pytest.mark.parametrize("place", PLACES)
def test_what_a_wrapper_has_half_done_is_not_saved(place):
    model = Toy()
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        changing(model, "on_step_end", wrap(PLACES[place], before=lambda: change_and_fail(model.head.bias))).train()
    assert "No checkpoint was saved" in finding("oom-fatal")["action"]


def test_a_parameter_that_has_left_the_optimizer_keeps_its_gradient():
    def run(ours):
        def leave(built):
            scale.grad, built.optimizer.optimizer = None, torch.optim.SGD(model.parameters(), lr=0.01)

        scale = torch.nn.Parameter(torch.ones(()))
        model = Toy(lambda model, x, loss: loss + scale)
        given = {"optimizers": (torch.optim.SGD([*model.parameters(), scale], lr=0.01), None)}
        changing(model, "on_step_end", leave, init=given, ours=ours).train()
        return scale.grad

    assert run(True) == run(False) == 3


class Noam:
    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, 0

    @property
    def param_groups(self):
        return self.optimizer.param_groups

    def step(self, closure=None):
        self.steps += 1
        self.optimizer.step()

    def state_dict(self):
        return {name: value for name, value in vars(self).items() if name != "optimizer"}


@pytest.mark.parametrize("place", PLACES)
def test_a_wrapper_may_save_its_attributes(tmp_path, place):
    changing(Toy(), "on_step_end", wrap(PLACES[place], Noam), out=tmp_path, save_steps=STEP).train()
    assert torch.load(tmp_path / f"checkpoint-{STEP}/optimizer.pt") == {"steps": 1}


class SharingAttributes(torch.optim.Optimizer):
    def __init__(self, inner):
        self.__dict__ = inner.__dict__
        self.inner = inner

    def state_dict(self):
        return self.inner.state_dict()


def test_a_wrapper_may_share_the_attributes_of_its_optimizer(tmp_path):
    inner = torch.optim.SGD((model := Toy()).parameters(), lr=0.01)
    given = torch.optim.lr_scheduler.LambdaLR(inner, lambda step: 1)
    trained(model, rows(4), out=tmp_path, save_steps=2, init={"optimizers": (SharingAttributes(inner), given)})
    assert torch.load(tmp_path / "checkpoint-2/optimizer.pt") == inner.state_dict()


def replace_the_last(built, added):
    built.callback_handler.callbacks.remove(built.spare)
    built.add_callback(added)


def replace_by_hand(built, added):
    built.remove_callback(built.spare)
    built.callback_handler.callbacks.append(added)


def rebuild_the_list(built, added):
    handler = built.callback_handler
    handler.callbacks = [added if each is built.spare else each for each in handler.callbacks]


WAYS = {
    "add_callback": Trainer.add_callback,
    "into the list": lambda built, added: built.callback_handler.callbacks.append(added),
    "for another": replace_the_last,
    "for another, into the list": replace_by_hand,
    "for another, in a new list": rebuild_the_list,
}


def with_a_late_callback(model, late, event="on_step_end", way="add_callback", **options):
    built = changing(model, event, lambda built: WAYS[way](built, late), **options)
    built.spare = TrainerCallback()
    built.add_callback(built.spare)
    return built


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("event", EVENTS[:3])
@pytest.mark.thinned
def test_a_nan_from_a_callback_that_was_added_is_kept_out(event, way):
    model = Toy()
    late = callback("on_pre_optimizer_step", lambda: model.head.bias.grad.fill_(NAN), STEP)
    (built := with_a_late_callback(model, late, event, way)).train()
    assert (is_finite(weights(built)), finding("nonfinite-gradients")["step"]) == (True, STEP)


def on_the_instance(action):
    plain = TrainerCallback()
    plain.on_pre_optimizer_step = lambda *args, **kwargs: action()
    return plain


def of_no_subclass(action):
    class Duck:
        def __getattr__(self, event):
            return lambda *args, **kwargs: action() if event == "on_pre_optimizer_step" else None

    return Duck()


@pytest.mark.parametrize("make", [on_the_instance, of_no_subclass])
def test_a_handler_need_not_be_a_method_of_a_callbacks_class(make):
    model = Toy()
    built = trainer(model, rows(8))

    def spoil():
        if len(model.seen) == 6:
            model.head.bias.grad.fill_(NAN)

    built.add_callback(make(spoil))
    built.train()
    assert (is_finite(weights(built)), finding("nonfinite-gradients")["step"]) == (True, 3)


def test_the_norm_stays_trainers_when_an_added_callback_clips_a_part():
    model = Toy()
    late = callback("on_pre_optimizer_step", lambda: built.accelerator.clip_grad_norm_([model.head.bias], 10))
    (built := with_a_late_callback(model, late, logging_steps=1)).train()
    right = [entry["grad_norm"] for entry in built.state.log_history if "grad_norm" in entry]
    assert [step["norm"] for step in recorded("step")] == pytest.approx(right[: STEP + 2], rel=1e-3)


def test_a_replay_keeps_the_buffer_that_an_added_callback_has_set():
    def run(failing):
        fail = failing_in_call(failing)
        model = Toy(lambda model, x, loss: fail(model, x, loss * model.scale))
        model.register_buffer("scale", torch.tensor(1.0))
        (built := with_a_late_callback(model, callback("on_step_begin", lambda: model.scale.mul_(0.5)))).train()
        return built

    assert distance(run(None), run(STEP)) == 0
    assert finding("oom-recovered")["evidence"]["exact"]


EDITED = {
    "the gradients": lambda model: model.head.bias.grad,
    "a weight": lambda model: model.head.bias.detach(),
    "a buffer": lambda model: model.scale,
}


@pytest.mark.parametrize("what", EDITED)
def test_a_replay_without_the_edit_of_an_added_callback_is_inexact(what):
    model = Toy(failing_in_call(2 * STEP))
    model.register_buffer("scale", torch.tensor(1.0))
    with_a_late_callback(model, callback("on_substep_end", lambda: EDITED[what](model).mul_(0.5)), accumulate=2).train()
    assert f"changes {what} in on_substep_end" in finding("oom-recovered")["action"]


class Noise(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, hidden):
        return hidden + torch.randn(hidden.shape, generator=self.generator)


def growing(model, layer, steps):
    grow = callback("on_step_begin", lambda: setattr(model, "dropout", layer), STEP + 1)
    built = trainer(model, rows(2 * steps), grow)
    built.train()
    return built


class Centering(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(4), persistent=False)

    def forward(self, hidden):
        self.running_mean.data.lerp_(hidden.detach().mean(0), 0.1)
        return hidden - self.running_mean


def batch_norm():
    return torch.nn.BatchNorm1d(4, affine=False)


def with_a_nan_in(step):
    model = Toy()
    model.hidden.register_forward_hook(lambda _, x, y: y * NAN if len(model.seen) == 2 * (step - 1) else y)
    return model


@pytest.mark.parametrize(("layer", "had_buffers"), [(batch_norm, False), (batch_norm, True), (Centering, True)])
@pytest.mark.parametrize(("step", "is_restored"), [(STEP + 1, False), (80, True)])
def test_the_statistics_of_an_added_layer_are_restored_or_not_said_to_be(step, is_restored, layer, had_buffers):
    model = with_a_nan_in(step)
    if had_buffers:
        model.register_buffer("spare", torch.zeros(1))
    growing(model, layer(), step)
    assert model.dropout.running_mean.isfinite().all() == is_restored
    assert ("buffers are as before it" in finding("nonfinite-gradients")["action"]) == is_restored


@pytest.mark.parametrize("swaps", [False, True])
def test_a_skip_keeps_what_was_done_to_buffers_after_a_stream_had_ended(swaps):
    class Plain(Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, batch_size=2)

    def reset():
        if built.state.global_step == 5:
            model.dropout[0].running_mean.fill_(7)
            if swaps:
                model.dropout.append(torch.nn.Identity())
                swap(lambda built: built)(built)

    model = with_a_nan_in(6)
    model.dropout = torch.nn.Sequential(batch_norm())
    (built := trainer(model, Stream(10), callback("on_epoch_end", reset), kind=Plain, max_steps=6)).train()
    assert model.dropout[0].running_mean.tolist() == [7] * 4


def test_a_layer_that_comes_with_a_new_optimizer_is_guarded_at_once():
    def grow(built):
        model.dropout = batch_norm()
        swap(lambda built: built)(built)

    model = with_a_nan_in(STEP)
    (built := changing(model, "on_step_end", grow)).train()
    assert (is_finite(weights(built)), finding("nonfinite-gradients")["step"]) == (True, STEP)


@pytest.mark.parametrize("layer", [Noise, batch_norm])
def test_a_replay_rewinds_an_added_layer(layer):
    assert distance(growing(Toy(failing_in_call(80)), layer(), 82), growing(Toy(), layer(), 82)) == 0


def test_the_buffers_of_a_layer_that_was_taken_out_are_let_go():
    model, alive = Toy(), []
    model.dropout = batch_norm()
    mean = weakref.ref(model.dropout.running_mean)
    model.spoil = lambda model, x, loss: alive.append(mean() is not None) or loss
    growing(model, torch.nn.Identity(), 82)
    assert (alive[0], alive[-1]) == (True, False)


class LateNoise(torch.nn.Module):
    generator = None

    def forward(self, hidden):
        self.generator = self.generator or torch.Generator().manual_seed(1)
        return Noise.forward(self, hidden)


def test_a_replay_rewinds_a_generator_that_the_first_forward_pass_made():
    def run(failing):
        model = Toy(failing_in_call(failing))
        model.dropout = LateNoise()
        return trained(model, rows(10), ours={"exact": True})

    assert distance(run(None), run(4)) == 0


def with_an_expanded_buffer(model):
    model.register_buffer("positions", torch.arange(4.0).expand(2, 4))
    return model


def test_an_expanded_buffer_hinders_neither_a_skip_nor_a_replay():
    assert is_finite(weights(trained(with_an_expanded_buffer(with_a_nan_in(3)), rows(8))))
    right, replayed = (trained(with_an_expanded_buffer(Toy(failing_in_call(n))), rows(8)) for n in (None, 3))
    assert distance(right, replayed) == 0


def test_a_replay_before_a_new_generator_is_found_is_inexact():
    growing(Toy(failing_in_call(STEP + 1)), Noise(), STEP + 1)
    assert "a new random generator" in finding("oom-recovered")["action"]


@pytest.mark.parametrize(("step", "is_exact"), [(STEP, False), (80, True)])
def test_the_count_of_a_loss_that_is_patched_in_is_rewound_or_not_said_to_be(step, is_exact):
    def patch(built):
        def compute_loss(*args, **kwargs):
            built.losses += 1
            return stock(*args, **kwargs) * (-1) ** built.losses

        stock, built.compute_loss, built.losses = built.compute_loss, compute_loss, 0

    right, ours = (changing(Toy(failing_in_call(n)), "on_step_begin", patch, max_steps=step + 1) for n in (None, step))
    right.train(), ours.train()
    assert (distance(ours, right) == 0, finding("oom-recovered")["evidence"]["exact"]) == (is_exact, is_exact)
