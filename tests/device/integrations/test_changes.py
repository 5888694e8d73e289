"""Changes in mid-run, under a fused optimizer, which is told on the device to skip, and under the rungs."""

import pytest
import torch

from tests.device.memory.test_recovery import remedies
from tests.guards.test_updates import is_finite
from tests.integrations.transformers.test_changes import (
    NAN,
    PLACES,
    STEP,
    Wrapper,
    batch_norm,
    callback,
    changing,
    swap,
    with_a_late_callback,
    with_a_nan_in,
    wrap,
)
from tests.support import simdev
from tests.support.toys import (
    AfterStep,
    Normed,
    Toy,
    distance,
    finding,
    findings,
    llama,
    nan_at,
    pictures,
    rows,
    text,
    trainer,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*optimizer.step")
FUSED = {"optim": "adamw_torch_fused"}


def add_a_group(built):
    built.model.extra = torch.nn.Parameter(torch.zeros(1, device=built.args.device))
    built.optimizer.optimizer.add_param_group({"params": [built.model.extra], "fused": False, "initial_lr": 0.01})
    built.lr_scheduler.base_lrs.append(0.01)
    built.lr_scheduler.lr_lambdas.append(lambda step: 1)


def unfuse(built):
    built.optimizer.param_groups[0]["fused"] = False


CHANGES = {
    "an unfused group": add_a_group,
    "a group unfused": unfuse,
    "SGD inside": swap(lambda built: built.optimizer),
    "a fused one inside": swap(lambda built: built.optimizer, torch.optim.AdamW, fused=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_healthy_run_is_untouched(change):
    ours, stock = (changing(Toy(), "on_step_end", CHANGES[change], ours=ours, **FUSED) for ours in (True, False))
    ours.train(), stock.train()
    assert distance(ours, stock) == 0


@pytest.mark.parametrize("change", CHANGES)
def test_a_nan_is_kept_out_before_and_after_the_change(change):
    def spoil(model, x, loss):
        return loss * nan_at(STEP - 1)(model, x, 1.0) * nan_at(STEP)(model, x, 1.0)

    (built := changing(Toy(spoil), "on_step_end", CHANGES[change], **FUSED)).train()
    assert is_finite(weights(built))
    assert [found["step"] for found in findings("nonfinite-gradients")] == [STEP - 1, STEP]


def test_a_skip_that_is_read_after_a_new_layer_was_found_does_not_claim_its_statistics():
    def grow(step, control):
        if step == 7:
            model.stem.append(torch.nn.BatchNorm2d(16, affine=False).to(built.args.device))

    model = Normed(spoil=lambda model, x: x * NAN if model.calls == 8 else x)
    model.stem = torch.nn.Sequential(model.stem)
    (built := trainer(model, pictures(20), AfterStep(grow), **FUSED)).train()
    assert not is_finite(weights(built))
    assert "there was no copy yet" in finding("nonfinite-gradients")["action"]


def test_nor_does_it_where_the_model_had_no_buffers_before():
    def grow(step, control):
        if step == 7:
            model.dropout = batch_norm().to(built.args.device)

    (built := trainer(model := with_a_nan_in(9), rows(24), AfterStep(grow), **FUSED)).train()
    assert not is_finite(weights(built))
    assert "there was no copy yet" in finding("nonfinite-gradients")["action"]


def test_a_buffer_that_is_expanded_on_the_device_is_put_back():
    def count(model, x, loss):
        model.counts[0] += 1
        return loss * nan_at(3)(model, x, 1.0)

    built = trainer(model := Toy(count), rows(8), **FUSED)
    model.register_buffer("counts", torch.zeros(4, device=built.args.device).expand(2, 4))
    built.train()
    assert (is_finite(weights(built)), model.counts.cpu().tolist()) == (True, [[3] * 4] * 2)


def test_gradients_that_an_added_callback_cleans_are_applied():
    def run(ours):
        model = Toy(lambda model, x, loss: loss * NAN if len(model.seen) == 2 * STEP else loss)
        late = callback("on_pre_optimizer_step", lambda: [w.grad.nan_to_num_() for w in model.parameters()])
        (built := with_a_late_callback(model, late, ours=ours, **FUSED)).train()
        return built

    assert distance(run(True), run(False)) == 0


def on_both(work, share):
    """The weights of a stock Trainer on a large device, and ours on that share of its peak."""
    right = work(False)
    simdev.reset(int(share * torch.accelerator.max_memory_allocated()))
    return right, work({"exact": True})


@pytest.mark.parametrize("place", PLACES)
def test_an_optimizer_stays_paged_inside_a_wrapper(place):
    def work(ours):
        change = AfterStep(lambda step, _: step == 1 and wrap(PLACES[place])(built))
        (built := trainer(llama(4, 128), text(6, 16), change, ours=ours, **FUSED)).train()
        return weights(built)

    assert distance(*on_both(work, 0.8)) == 0
    assert (remedies()[-1], len(findings("oom-recovered"))) == ("offload-optimizer", 1)


class SharingState(Wrapper):
    """Keeps slow weights in the inner optimizer's state, as a Lookahead may."""

    def step(self, closure=None):
        self.inner_step()
        weight = self.param_groups[0]["params"][1]
        slow = self.inner.state[weight].setdefault("slow", weight.detach().clone())
        weight.data.copy_(slow.lerp_(weight.data, 0.5))


class Unpageable(torch.optim.SGD):
    pass


inside = PLACES["the one in accelerate's wrapper"]


def go_back(built):
    built.optimizer.optimizer = built.first


PLANS = {
    "a wrapper shares the state": {1: wrap(inside, SharingState)},
    "back to the paged one": {1: swap(inside, Unpageable), 2: go_back},
    "on to one that needs paging": {1: swap(inside, Unpageable), 2: swap(inside, torch.optim.AdamW, fused=True)},
}


@pytest.mark.parametrize("plan", PLANS)
def test_paging_goes_on_through_changes_of_the_optimizer(plan):
    def work(ours):
        def change(step, control):
            if plan == "back to the paged one" and step == 1:
                built.first = built.optimizer.optimizer
            PLANS[plan].get(step, id)(built)

        (built := trainer(llama(4, 128), text(8, 16), AfterStep(change), ours=ours, **FUSED)).train()
        return weights(built)

    assert (distance(*on_both(work, 0.6)), remedies()[-1]) == (0, "offload-optimizer")


@pytest.mark.usefixtures("replay_alone")
def test_a_layer_that_is_added_to_a_checkpointed_block_counts_each_batch_once():
    def work(ours):
        def grow(step, control):
            if step == 2:
                built.model.blocks[0].append(torch.nn.BatchNorm2d(16, affine=False).to(built.args.device))

        (built := trainer(Normed(6), pictures(64, 16), AfterStep(grow), ours=ours, batch=16, **FUSED)).train()
        return weights(built)

    assert (distance(*on_both(work, 0.7)), remedies()) == (0, ["checkpointing"])
