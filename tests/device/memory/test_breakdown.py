"""An out-of-memory error says what holds the memory, and its advice works."""

import re

import pytest
import torch
from torch import nn

from tests.support import simdev
from tests.support.language_models import decoder, gpt2, lora, t5
from tests.support.short_of_memory import LOOPS, Denoiser
from tests.support.toys import MIB, Normed, finding, llama, pictures, text, trained

WATCH = {"mode": "watch"}
PLAN = {"batch": 8, "max_steps": 2, "optim": "adamw_torch_fused"}


def fatal(*args, **options):
    with pytest.raises(torch.OutOfMemoryError):
        trained(*args, **PLAN | options)
    return finding("oom-fatal")


def stock_peak(*args, **options):
    simdev.reset()
    trained(*args, ours=False, **PLAN | options)
    return torch.accelerator.max_memory_allocated()


class Greedy(nn.Linear):
    def __init__(self, phase):
        super().__init__(64, 64)
        self.phase = phase

    def forward(self, x):
        x = super().forward(x)
        if self.phase == "forward":
            return x + x.new_zeros(64 * MIB).sum()
        # A view costs nothing, but the gradient of a part of it has the size of the whole.
        return x + (self.bias[0] * x.new_ones(1)).expand(64 * MIB)[:1] * self.weight[0, 0]


@pytest.mark.parametrize("ours", [True, WATCH], ids=["fix", "watch"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_fatal_error_names_its_module(phase, ours):
    model = llama(3)
    model.model.layers[1].mlp = nn.Sequential(model.model.layers[1].mlp, Greedy(phase))
    simdev.reset(32 * MIB)
    found = fatal(model, text(8), batch=2, ours=ours)
    assert (found["evidence"]["module"], found["evidence"]["phase"]) == ("model.layers.1.mlp.1", phase)
    assert "model.layers.1.mlp.1" in found["message"]
    assert "arguments" not in found["evidence"]


def test_a_module_without_weights_is_named_in_the_backward_pass_too():
    class Spread(nn.Module):
        def forward(self, x):
            return x + x.flatten()[:1].expand(64 * MIB).gather(0, x.new_zeros(1, dtype=torch.long))

    model = llama()
    model.model.layers[1].mlp = nn.Sequential(model.model.layers[1].mlp, Spread())
    simdev.reset(32 * MIB)
    assert fatal(model, text(8), batch=2)["evidence"]["module"] == "model.layers.1.mlp.1"


@pytest.mark.newest_only
@pytest.mark.parametrize("ours", [{}, WATCH], ids=["fix", "watch"])
@pytest.mark.parametrize("loop", ["Accelerate", "torch"])
def test_a_loop_that_cannot_save_is_told_its_module_too(loop, ours):
    model, sizes = llama(), iter([1, 64 * MIB])
    model.model.layers[1].mlp.register_forward_pre_hook(lambda _, args: args[0] + args[0].new_zeros(next(sizes)).sum())
    simdev.reset(32 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        LOOPS[loop](model, text(8), 2, ours)
    found = finding("oom-fatal")
    assert found["evidence"]["module"] == "model.layers.1.mlp"
    assert found["evidence"]["activations_by_layer"]["model.layers.0"] > 0
    assert "checkpoint" not in found["action"]


def test_the_parts_are_those_that_the_allocator_shows():
    model, used = llama(3, vocab=2048), {}
    for name in ("model.layers.1", "model.layers.2"):
        model.get_submodule(name).register_forward_pre_hook(
            lambda *_, name=name: used.update({name: torch.accelerator.memory_allocated()})
        )
    passes = iter([0, 0, 0, 1])  # in the second micro-batch of the second step, just after the head
    model.lm_head.register_forward_hook(lambda *_: simdev.fail_allocation(next(passes)))
    evidence = fatal(model, text(32), accumulate=2, ours=WATCH)["evidence"]
    size = sum(weight.nbytes for weight in model.parameters())
    held = [evidence[f"{name}_bytes"] for name in ("weights", "gradients", "optimizer_state", "logits")]
    assert held == pytest.approx([size, size, 2 * size, 8 * 64 * 2048 * 4], rel=0.01)
    layers = evidence["activations_by_layer"]
    assert layers["model.layers.1"] == pytest.approx(used["model.layers.2"] - used["model.layers.1"], rel=0.05)
    assert (sum(layers.values()), evidence["module"]) == (evidence["activations_bytes"], "LlamaForCausalLM")
    assert evidence["other_bytes"] < 0.05 * evidence["activations_bytes"]


MODELS = {
    "llama": lambda: (decoder(4, 64, 256), text(32)),
    "large vocabulary": lambda: (decoder(1, 16, 4096), text(32)),
    "gpt2": lambda: (gpt2(3, 32, 512), text(32)),
    "t5": lambda: (t5(2, 32, 256), text(32)),
    "lora": lambda: (lora(4, 64, 256), text(32)),
    "convolutions": lambda: (Normed(4), pictures(32, 32)),
}


def follow(make, arguments, rows, **options):
    """Raises if stock does not fit."""
    arguments = dict(arguments)
    batch = arguments.pop("per_device_train_batch_size", rows)
    accumulate = arguments.pop("gradient_accumulation_steps", 1)
    assert batch * accumulate == rows
    trained(*make(), ours=False, **PLAN | options | {"batch": batch, "accumulate": accumulate} | arguments)


@pytest.mark.thinned
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("ours", [True, WATCH], ids=["fix", "watch"])
def test_stock_fits_with_the_advised_arguments(name, ours):
    make, peak = MODELS[name], stock_peak(*MODELS[name]())
    for share in (0.85, 0.4):
        simdev.reset(share * peak)
        if ours is WATCH:
            found = fatal(*make(), ours=ours)
        else:
            trained(*make(), **PLAN)
            found = finding("oom-recovered")
        arguments = found["evidence"]["arguments"]
        assert found["advice"] == ", ".join(f"{name}={value}" for name, value in arguments.items()) + "."
        assert arguments["per_device_train_batch_size"] >= (2 if share > 0.5 else 1)
        simdev.reset(share * peak)
        follow(make, arguments, 8)


@pytest.mark.parametrize(
    ("make", "share", "advised"),
    [
        (lambda: (llama(8, 32), text(4, 128)), 0.6, "checkpointing=True"),
        (lambda: (llama(4, 128), text(4, 8)), 0.8, 'optim="adafactor"'),
    ],
)
def test_where_one_row_is_too_much_other_arguments_are_advised(make, share, advised):
    simdev.reset(capacity := share * stock_peak(*make(), batch=1))
    found = fatal(*make(), batch=1, ours=WATCH)
    assert advised in found["advice"]
    simdev.reset(capacity)
    follow(make, found["evidence"]["arguments"], 1)


@pytest.mark.newest_only
@pytest.mark.parametrize("share", [0.85, 0.6])
def test_an_accelerate_loop_gets_advice_in_its_own_terms_that_works(share):
    def train(batch, ours=False):
        LOOPS["Accelerate"](Denoiser(), pictures(2 * batch, 16), batch, ours)

    train(8)
    simdev.reset(capacity := share * torch.accelerator.max_memory_allocated())
    train(8, {})
    found = finding("oom-recovered")
    parts = re.search(r"batch_size by (\d+), with Accelerator\(gradient_accumulation_steps=\1\)", found["advice"])[1]
    assert "arguments" not in found["evidence"]
    simdev.reset(capacity)
    train(8 // int(parts))
