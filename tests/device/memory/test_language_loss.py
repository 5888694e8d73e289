"""The logits of one long row do not end a run."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from transformers.loss.loss_utils import LOSS_MAPPING

from tests.support import simdev
from tests.support.language_models import bart, decoder, gpt2, lora, t5
from tests.support.short_of_memory import LOOPS, installed
from tests.support.toys import MIB, distance, finding, findings, logged, text, trained, warnings, weights

SIZES = {"layers": 1, "width": 16, "vocab": 4099}
PLAN = {"batch": 1, "max_steps": 2, "logging_steps": 1, "optim": "adamw_torch_fused"}


def run(model=decoder, dtype=torch.bfloat16, length=250, vocab=4099, **options):
    built = trained(model(1, 16, vocab).to(dtype), text(8, length), **PLAN | options)
    return weights(built), logged(built, "loss")


def roomy(**options):
    simdev.reset()
    return *run(ours=False, **options), torch.accelerator.max_memory_allocated()


@pytest.mark.parametrize(
    ("share", "options"),
    [
        (0.6, {}),
        (0.85, {"dtype": torch.float32, "batch": 2, "length": 100, "accumulate": 2}),
        (0.7, {"dtype": torch.float32, "bf16": True}),
        (0.6, {"model": gpt2}),
        (0.6, {"model": lora}),
        (0.85, {"model": t5, "dtype": torch.float32}),
        (0.85, {"model": bart, "dtype": torch.float32}),
    ],
)
def test_a_loss_in_slices_gives_the_weights_and_the_logs_of_a_larger_device(share, options):
    right, losses, peak = roomy(**options)
    simdev.reset(share * peak)
    got, logged_losses = run(**options)
    assert (distance(got, right), logged_losses) == (0, losses)
    evidence = finding("oom-recovered")["evidence"]
    assert ("sliced-loss" in evidence["remedies"], evidence["exact"]) == (True, True)
    assert evidence["logits_bytes"] > evidence["activations_bytes"] / 2


@pytest.mark.newest_only
@pytest.mark.parametrize("loop", ["Accelerate", "torch"])
def test_a_loop_that_cannot_replay_gets_it_in_the_first_step(loop):
    def train(ours):
        return LOOPS[loop](decoder(**SIZES).bfloat16(), text(2, 250), 1, ours)

    right = train(False)
    simdev.reset(0.6 * torch.accelerator.max_memory_allocated())
    assert distance(train({}), right) == 0
    assert finding("oom-recovered")["evidence"]["remedies"] == ["sliced-loss"]


@pytest.mark.parametrize("model", [decoder, lora])
def test_where_the_logits_themselves_do_not_fit_they_are_never_formed(model):
    options = {"model": model, "dtype": torch.float32, "length": 100, "vocab": 32768, "optim": "sgd"}
    right, losses, peak = roomy(**options)
    simdev.reset(0.33 * peak)
    got, logged_losses = run(**options)
    assert (distance(got, right), logged_losses) == (pytest.approx(0, abs=1e-6), pytest.approx(losses, rel=1e-4))
    evidence = finding("oom-recovered")["evidence"]
    assert ("fused-loss" in evidence["remedies"], evidence["exact"]) == (True, False)


@pytest.mark.parametrize("is_read", [True, False])
def test_they_are_formed_for_a_hook_that_may_read_them_and_for_an_exact_run(is_read):
    def model(*sizes):
        built = decoder(*sizes)
        if is_read:
            built.lm_head.register_forward_hook(lambda *_: None)
        return built

    simdev.reset(12 << 20)
    with pytest.raises(torch.OutOfMemoryError):
        run(model, torch.float32, 100, 32768, ours={"exact": not is_read})
    reason = "code of yours in Linear may read the logits" if is_read else "the settings forbid it"
    assert f"fused-loss: {reason}" in finding("oom-fatal")["action"]


def test_a_loss_that_just_fits_draws_no_warning_and_the_hooks_go():
    before = dict(LOSS_MAPPING), torch.nn.CrossEntropyLoss.forward
    right, _, peak = roomy()
    simdev.reset(1.02 * peak)
    assert distance(run()[0], right) == 0
    assert "oom-recovered" not in warnings()
    assert (dict(LOSS_MAPPING), torch.nn.CrossEntropyLoss.forward) == before


def test_the_switch_turns_it_off():
    *_, peak = roomy()
    simdev.reset(0.6 * peak)
    with pytest.raises(torch.OutOfMemoryError):
        run(ours={"disable": ["sliced-loss", "fused-loss"]})


def test_a_mean_that_trainer_does_not_divide_is_still_proven_when_it_is_sliced():
    class Forgetful(type(decoder(**SIZES))):
        def forward(self, input_ids, labels, **kwargs):
            return super().forward(input_ids=input_ids, labels=labels)

    def model(*sizes):
        torch.manual_seed(0)
        return Forgetful(decoder(*sizes).config)

    right, _ = run(model, accumulate=2)
    simdev.reset(0.6 * torch.accelerator.max_memory_allocated())
    assert distance(run(model, accumulate=2)[0], right) == 0
    assert findings("oom-recovered")
    assert finding("gradient-inflated")["evidence"]["proven"]


def by_hand(loss_of, ours):
    with installed(ours):
        model = decoder(**SIZES).to("npu")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in DataLoader(text(4, 64), 2):
            loss_of(model, {name: value.to("npu") for name, value in batch.items()}).backward()
            optimizer.step()
            optimizer.zero_grad()
    return weights(model)


@pytest.mark.newest_only
def test_a_script_that_just_fits_may_write_to_its_logits():
    def cooled(model, batch):
        output = model(**batch)
        output.logits.detach().div_(2)
        return output.loss

    right = by_hand(cooled, False)
    simdev.reset(1.1 * torch.accelerator.max_memory_allocated())
    assert (distance(by_hand(cooled, {}), right), warnings()) == (0, [])
    assert "in slices" in finding("memory-pressure")["action"]


@pytest.mark.newest_only
def test_a_checkpointed_loss_takes_the_same_path_when_there_is_more_room_the_second_time():
    def checkpointed(model, batch):
        def loss_of(hidden):
            return torch.nn.CrossEntropyLoss()(model.lm_head(hidden), batch["labels"].flatten())

        hidden = model.model(batch["input_ids"])[0].flatten(0, 1)
        _teacher = torch.empty(8 * MIB, dtype=torch.uint8, device="npu")
        return checkpoint(loss_of, hidden, use_reentrant=False)

    simdev.reset(17 * MIB)
    right = by_hand(checkpointed, False)
    simdev.reset(17 * MIB)
    assert distance(by_hand(checkpointed, {}), right) == 0
