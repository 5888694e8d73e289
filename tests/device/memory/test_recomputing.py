"""Activation checkpointing computes a block again as it was in the first pass."""

import random

import pytest
import torch
from torch import nn
from transformers import Trainer, set_seed

from observatory.memory.gauges import Gauges
from observatory.memory.remedies.checkpointing import Checkpointing
from observatory.snapshots.buffers import BufferBackup
from tests.device.memory.test_recovery import only, remedies
from tests.support import simdev
from tests.support.toys import distance, finding, trained, weights

WIDTH = 32


def plain(wrap=lambda layer: layer):
    return nn.Sequential(wrap(nn.Linear(WIDTH, WIDTH)), nn.GELU(), wrap(nn.Linear(WIDTH, WIDTH)))


class Block(nn.Module):
    """`compute(block, x)` is its forward pass."""

    def __init__(self, compute):
        super().__init__()
        self.layers, self.compute = plain(), compute
        self.generator, self.scale, self.kept = torch.Generator().manual_seed(3), 1.0, []

    def forward(self, x):
        return self.compute(self, x)


class Residual(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(8))

    def forward(self, x, labels=None):
        for block in self.blocks:
            x = x + 0.1 * block(x)
        return {"loss": x.pow(2).mean()}


def assert_the_same_on_a_smaller_device(block=plain, compute_loss=Trainer.compute_loss):
    def run(ours):
        set_seed(0)
        data = [{"x": torch.randn(128, WIDTH)} for _ in range(24)]
        kind = type("Own", (Trainer,), {"compute_loss": compute_loss})
        return weights(trained(Residual(block), data, kind=kind, batch=8, ours=ours))

    right = run(False)
    simdev.reset(0.8 * torch.accelerator.max_memory_allocated())
    assert distance(run(only("checkpointing", "offload-activations")), right) == 0
    assert (remedies(), finding("oom-recovered")["evidence"]["exact"]) == (["checkpointing"], True)


def masked(block, x):
    return block.layers(x) * (torch.rand(x.shape, generator=block.generator) > 0.1).to(x.device)


def sharing_a_dict():
    def gated(block, x):
        return block.layers(x) * block.shared.pop("gate")

    block, shared = Block(gated), {}
    block.shared = shared
    block.layers[1].register_forward_hook(lambda module, inputs, output: shared.update(gate=output.sigmoid()))
    return block


BLOCKS = {
    "a dict that a hook fills": sharing_a_dict,
    "spectral norm": lambda: plain(nn.utils.parametrizations.spectral_norm),
    "the older spectral norm": lambda: plain(nn.utils.spectral_norm),
    "Python's random": lambda: Block(lambda block, x: block.layers(x * random.uniform(0, 2))),
    "stochastic depth": lambda: Block(lambda block, x: x * 0 if random.random() < 0.2 else block.layers(x)),
    "its own generator": lambda: Block(masked),
}


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
@pytest.mark.newest_only
def test_a_block_with_a_state_is_computed_again_from_where_it_began(block):
    assert_the_same_on_a_smaller_device(block)


def test_neither_an_earlier_result_nor_a_copy_of_a_constant_is_held_until_the_backward_pass():
    def keeping_its_map(block, x):
        block.map = x.detach().repeat(1, 1, 4)
        return block.layers(x)

    def block():
        built = Block(keeping_its_map)
        built.register_buffer("mask", torch.ones(8, 128, 4 * WIDTH))
        return built

    model, x = Residual(block).to("npu"), torch.randn(8, 128, WIDTH).to("npu")
    rung = Checkpointing(Gauges(torch.device("cpu"), None, None), model, BufferBackup(model))
    assert rung.obstacle(None) is None
    model(x)
    before = torch.accelerator.memory_allocated()
    with rung.micro_batch():
        loss = model(x)["loss"]
        held = torch.accelerator.memory_allocated() - before
        loss.backward()
    assert held < 16 * x.nbytes  # the eight blocks' inputs are 8, their maps 32, and their masks 32


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.torchscript
def test_torchscript_is_not_checkpointed():
    model = Residual(lambda: nn.Sequential(torch.jit.script(plain())))
    assert Checkpointing(None, model, None).obstacle(None) == "the model has no repeated blocks"


def test_a_block_is_computed_again_with_the_switches_of_its_pass():
    """As with two adapters, each for a pass of its own."""

    def in_two_settings(trainer, model, inputs, **kwargs):
        loss = 0
        for scale in (0.5, 2.0):
            for block in model.blocks:
                block.scale, block.kept = scale, []
            loss = loss + model(**inputs)["loss"]
        return loss

    def compute(block, x):
        block.kept.append(None)
        return block.layers(x * block.scale / len(block.kept))

    assert_the_same_on_a_smaller_device(lambda: Block(compute), in_two_settings)


def test_a_block_is_computed_again_with_the_weights_that_it_was_called_with():
    def with_noise(trainer, model, inputs, **kwargs):
        noisy = {name: weight + 0.05 * torch.randn_like(weight) for name, weight in model.named_parameters()}
        return torch.func.functional_call(model, noisy, (), dict(inputs))["loss"]

    assert_the_same_on_a_smaller_device(compute_loss=with_noise)


def test_a_block_may_be_computed_again_for_several_backward_passes():
    def weighed_by_its_gradient(trainer, model, inputs, **kwargs):
        loss = model(**inputs)["loss"]
        return loss / torch.autograd.grad(loss, model.blocks[-1][0].weight, retain_graph=True)[0].norm()

    assert_the_same_on_a_smaller_device(compute_loss=weighed_by_its_gradient)


def test_checkpointing_gives_way_when_a_block_first_computes_otherwise_in_a_later_step():
    outside = {}

    def switching(trainer, model, inputs, **kwargs):
        outside["is short"] = trainer.state.global_step == 2
        loss, outside["is short"] = model(**inputs)["loss"], False
        return loss

    def compute(block, x):
        return block.layers(x if outside["is short"] else x[:, :, :1].sin() * x)

    assert_the_same_on_a_smaller_device(lambda: Block(compute), switching)
