"""Trainers under the real DeepSpeed, on the CPU. They are built inside a rank."""

import os

os.environ["DS_ACCELERATOR"] = "cpu"

import accelerate
import deepspeed
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState

from tests.support import toys

deepspeed.ops.__compatible_ops__ = {}  # else it compiles collectives of its own, where gloo will do
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks for quick fp16, and slow will do


def trainer(stage, model, data, *callbacks, config=None, **options):
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    AcceleratorState._reset_state(reset_partial_state=True)  # it takes one configuration for good
    accelerate.PartialState(backend="gloo")  # Trainer would choose a back end only for an accelerator
    zero = {"stage": stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    zero |= {"stage3_prefetch_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    auto = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    config = dict.fromkeys(auto, "auto") | {"zero_optimization": zero, "fp16": {"enabled": "auto"}} | (config or {})
    defaults = {"use_cpu": False, "optim": "adamw_torch", "accelerator_config": {"use_configured_state": True}}
    built = toys.trainer(model, data, *callbacks, deepspeed=config, **defaults | options)
    assert (built.is_deepspeed_enabled, built.args.world_size) == (True, dist.get_world_size())
    return built


def trained(*args, resume=None, **options):
    built = trainer(*args, **options)
    built.train(resume and str(resume))
    return built


def weights(built):
    with deepspeed.zero.GatheredParameters(list(built.model.parameters())):
        return toys.weights(built)


class Mean(torch.nn.Module):
    """Trainer takes its **kwargs to mean that it divides by num_items_in_batch. `spoil(step)` scales its loss."""

    def __init__(self, spoil=None, unused=False):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.head = torch.nn.Linear(1, 5), torch.nn.Linear(5, 1)
        self.unused = torch.nn.Linear(3, 3) if unused else None
        self.spoil, self.calls = spoil, 0

    def forward(self, x, labels=None, **kwargs):
        self.calls += torch.is_grad_enabled()
        loss = ((self.head(self.hidden(x / 100)) - labels) ** 2).mean().float()
        return {"loss": loss * self.spoil(self.calls) if self.spoil else loss}


class Plain(Mean):
    accepts_loss_kwargs = False
