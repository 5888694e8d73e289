"""Updates that 16-bit weights round away are named, and those that are kept in any way are not."""

import peft
import pytest
import torch

from observatory.integrations.transformers.loop import TrainerLoop
from tests.support.model_loops import OTHER_LOOPS, adam, in_torch, in_trainer
from tests.support.toys import AfterStep, distance, finding, findings, llama, text, trained, trainer

DATA = text(28, 8)


def small():
    return llama(1, 32).bfloat16()


class Signs(torch.optim.Optimizer):
    """One that we know nothing of. It rounds to the nearest, at random, or keeps the rest for later."""

    def __init__(self, parameters, rounding):
        super().__init__(parameters, {"lr": 1e-5})
        self.rounding, self.rests = rounding, {}

    @torch.no_grad()
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            holder, key = (self.state[weight], "rest") if self.rounding == "kahan" else (self.rests, weight)
            exact = weight.float() - self.param_groups[0]["lr"] * weight.grad.sign() + holder.get(key, 0)
            if self.rounding == "stochastic":
                noise = torch.randint(1 << 16, exact.shape, dtype=torch.int32)
                exact = ((exact.view(torch.int32) + noise) & -65536).view(torch.float32)
            weight.copy_(exact)
            if self.rounding.startswith("kahan"):
                holder[key] = exact - weight


@pytest.mark.thinned
@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused", "sgd", "adafactor"])
def test_they_are_named_after_the_warmup_and_nothing_is_changed(optim):
    stock, ours = (
        trained(small(), DATA, learning_rate=1e-5, optim=optim, warmup_steps=3, ours=x) for x in (False, True)
    )
    assert (finding("updates-lost")["evidence"]["share"] > 0.6, distance(stock, ours)) == (True, 0)


@pytest.mark.newest_only
@pytest.mark.parametrize("loop", OTHER_LOOPS)
def test_they_are_named_in_any_loop(loop):
    loop(small(), DATA, adam(1e-5))
    assert finding("updates-lost")["step"] <= 10


@pytest.mark.newest_only
def test_the_variance_of_torchs_adafactor_is_no_compensation():
    in_torch(small(), DATA, lambda parameters: torch.optim.Adafactor(parameters, 1e-5))
    assert findings("updates-lost")


@pytest.mark.newest_only
@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "kahan", "kahan beside the state"])
def test_an_unknown_optimizer_is_judged_by_what_it_does(rounding):
    in_trainer(small(), DATA, lambda parameters: Signs(parameters, rounding))
    assert bool(findings("updates-lost")) == (rounding == "nearest")


@pytest.mark.newest_only
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (small, {"learning_rate": 1e-3}),
        (small, {"learning_rate": 1e-3, "warmup_steps": 2000}),
        (lambda: llama(1, 32), {"learning_rate": 1e-5, "bf16": True}),
        (lambda: peft.get_peft_model(small(), peft.LoraConfig(target_modules=["q_proj"])), {"learning_rate": 1e-5}),
    ],
    ids=["a rate that suffices", "a long warmup", "autocast", "LoRA on bf16"],
)
def test_updates_that_arrive_are_not_named(build, options):
    trained(build(), DATA, **options)
    assert not findings("updates-lost")


@pytest.mark.newest_only
def test_rows_without_a_gradient_have_lost_nothing():
    model = llama(1, 32, vocab=8192).bfloat16().requires_grad_(False)
    model.model.embed_tokens.requires_grad_(True)
    in_torch(model, DATA, adam(1e-3))
    assert not findings("updates-lost")


@pytest.mark.newest_only
def test_a_warmup_that_the_script_writes_itself_is_waited_for():
    in_torch(small(), DATA, adam(0.0), lambda step, optimizer: optimizer.param_groups[0].update(lr=step * 1e-7))
    assert not findings("updates-lost")


@pytest.mark.newest_only
@pytest.mark.parametrize("rate", [1e-5, 1e-3])
def test_a_dry_run_that_ends_in_the_warmup_goes_by_the_peak_of_the_rate(rate):
    ask = AfterStep(lambda step, _: step == 2 and TrainerLoop.of(built).engine.emit("on_dry_run_end"))
    built = trainer(small(), DATA[:6], ask, learning_rate=rate, warmup_steps=2000, optim="adamw_torch")
    built.train()
    assert bool(findings("updates-lost")) == (rate == 1e-5)
