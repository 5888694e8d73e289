"""Weights that transformers itself shards over two ranks, with FSDP."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

from tests.support.processes import DDP, on_ranks
from tests.support.toys import finding, llama, text, trained, warnings

pytestmark = [
    pytest.mark.newest_only,
    pytest.mark.skipif(not hasattr(transformers.Trainer, "_mixed_mesh_grad_norm"), reason="needs a newer transformers"),
]


def load(folder):
    sharding = transformers.distributed.DistributedConfig(fsdp_size=2)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=sharding)


def nan_with_lora_beside_a_shard(folder):
    model, calls = peft.get_peft_model(load(folder), peft.LoraConfig(target_modules=["q_proj"])), []
    model.base_model.model.model.norm.requires_grad_(True)

    def spoil(module, inputs, output):
        calls.append(1)
        return output * float("nan") if len(calls) == 2 and dist.get_rank() == 1 else output

    model.base_model.model.model.layers[0].mlp.register_forward_hook(spoil)
    trained(model, text(16, 8), optim="adamw_torch", **DDP)
    return all(getattr(weight, "_local_tensor", weight).isfinite().all() for weight in model.parameters())


def test_a_nan_is_skipped_where_sharded_and_whole_weights_train_together(tmp_path):
    llama(1, 16).save_pretrained(tmp_path / "base")
    assert on_ranks(nan_with_lora_beside_a_shard, tmp_path / "base") == [True, True]
    assert (finding("nonfinite-gradients")["step"], "correction-unavailable" in warnings()) == (2, False)


def with_a_layer_cut_off(folder):
    model = load(folder)
    model.model.layers[0].mlp.gate_proj.register_forward_hook(lambda module, inputs, output: torch.ones_like(output))
    trained(model, text(16, 8), optim="adamw_torch", **DDP)


def test_a_sharded_layer_that_gets_no_gradient_is_named(tmp_path):
    llama(1, 16).save_pretrained(tmp_path / "base")
    on_ranks(with_a_layer_cut_off, tmp_path / "base")
    assert finding("parameters-without-gradient")["evidence"]["parameters"] == ["model.layers.0.mlp.gate_proj.weight"]
