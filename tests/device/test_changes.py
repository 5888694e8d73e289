"""A fused optimizer is told on the device to skip, so a change to it in mid-run must be followed."""

import pytest
import torch

from tests.support.toys import AfterStep, Normed, Toy, distance, finding, findings, nan_at, pictures, trainer
from tests.trainer.test_changes import NAN, STEP, callback, changing, is_finite, swap, with_a_late_callback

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
    assert (is_finite(built), [found["step"] for found in findings("nonfinite-gradients")]) == (True, [STEP - 1, STEP])


def test_a_skip_that_is_read_after_a_new_layer_was_found_does_not_claim_its_statistics():
    def grow(step, control):
        if step == 7:
            model.stem.append(torch.nn.BatchNorm2d(16, affine=False).to(built.args.device))

    model = Normed(spoil=lambda model, x: x * NAN if model.calls == 8 else x)
    model.stem = torch.nn.Sequential(model.stem)
    (built := trainer(model, pictures(20), AfterStep(grow), **FUSED)).train()
    assert (is_finite(built), "could not be restored" in finding("nonfinite-gradients")["action"]) == (False, True)


def test_gradients_that_an_added_callback_cleans_are_applied():
    def run(ours):
        model = Toy(lambda model, x, loss: loss * NAN if len(model.seen) == 2 * STEP else loss)
        late = callback("on_pre_optimizer_step", lambda: [w.grad.nan_to_num_() for w in model.parameters()])
        (built := with_a_late_callback(model, late, ours=ours, **FUSED)).train()
        return built

    assert distance(run(True), run(False)) == 0
