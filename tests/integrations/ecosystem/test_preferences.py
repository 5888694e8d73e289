"""trl's preference and online trainers, whose batches are not plain rows."""

import datasets
import pytest
import torch
import transformers
import trl

from observatory import ObservatoryCallback
from tests.integrations.ecosystem.test_trainers import sentences, tokenizer
from tests.support.toys import arguments, distance, finding, llama, logged, stop_at, times_seen, warnings

PLAN = {"batch": 4, "accumulate": 2, "bf16": False, "gradient_checkpointing": False, "logging_steps": 1}


@pytest.fixture
def build(tmp_path):
    llama().save_pretrained(tmp_path / "base")  # the reference model is loaded from there

    def build(kind, columns, *callbacks, ours=True, init=None, **options):
        built = getattr(trl, f"{kind}Trainer")(
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"),
            args=arguments(getattr(trl, f"{kind}Config"), **PLAN | options),
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=tokenizer(),
            callbacks=[*callbacks, *[ObservatoryCallback()] * ours],
            **init or {},
        )
        built.remove_callback(transformers.PrinterCallback)
        return built

    return build


def failing(built, when):
    def hook(module, inputs, output):
        if when(output):
            torch.empty(1 << 60, dtype=torch.uint8)

    built.model.model.layers[0].mlp.register_forward_hook(hook)
    return built


def pairs():
    return {
        "prompt": sentences(),
        "chosen": [f" {s}" for s in sentences(1)],
        "rejected": [f" {s}" for s in sentences(50)],
    }


def grpo(build, *callbacks, resume=None, **options):
    """Returns the Trainer, and the prompts that it generated for."""
    seen = []

    def reward(prompts, completion_ids, **_):
        seen.extend(prompts[::2])
        return [float(sum(ids) % 7) for ids in completion_ids]

    plan = {"num_generations": 2, "max_completion_length": 2, "save_steps": 1000} | options
    prompts = {"prompt": [f"w{3 + i}" for i in range(32)]}
    built = build("GRPO", prompts, *callbacks, init={"reward_funcs": reward}, **plan)
    built.train(resume)
    return built, seen


@pytest.mark.parametrize(("batch", "accumulate"), [(4, 2), (2, 4), (8, 2), (2, 8)])
def test_grpo_resumed_in_another_shape_sees_each_prompt_once(build, tmp_path, batch, accumulate):
    _, before = grpo(build, stop_at(1), out=tmp_path / "run", batch=4, accumulate=4)
    _, after = grpo(build, out=tmp_path / "run", resume=True, batch=batch, accumulate=accumulate)
    assert times_seen(before, after) == {1: 32}


@pytest.mark.parametrize("written_by_us", [True, False])
def test_grpo_resumed_in_its_own_shape_is_bit_identical(build, tmp_path, written_by_us):
    plan = {"accumulate": 4, "num_train_epochs": 2}
    grpo(build, stop_at(5 if written_by_us else 1), out=tmp_path / "run", ours=written_by_us, **plan)
    assert distance(grpo(build, out=tmp_path / "run", resume=True, **plan)[0], grpo(build, **plan)[0]) == 0


def test_grpo_resumed_amid_its_completions_is_called_inexact(build, tmp_path):
    grpo(build, stop_at(1), out=tmp_path / "run", num_iterations=2, max_steps=4)
    grpo(build, out=tmp_path / "run", resume=True, num_iterations=2, max_steps=4)
    assert "completions that were in use" in finding("resume-misplaced")["action"]


def test_a_replay_counts_no_metric_twice(build):
    calls = []

    def in_second_batch(output):
        calls.extend([1] * torch.is_grad_enabled())
        return torch.is_grad_enabled() and len(calls) == 4

    right, replayed = build("DPO", pairs(), ours=False), failing(build("DPO", pairs()), in_second_batch)
    right.train()
    replayed.train()
    assert (distance(replayed, right), warnings()) == (0, ["oom-recovered"])
    for metric in ("num_tokens", "rewards/chosen", "loss"):
        assert logged(replayed, metric) == logged(right, metric) != []


def test_pairs_are_not_split_in_evaluation(build):
    built = failing(build("DPO", pairs()), lambda output: len(output) > 4)
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        built.evaluate(built.train_dataset)
    assert (warnings(), "not made of those of its rows" in finding("oom-fatal")["action"]) == (["oom-fatal"], True)


def test_rows_with_equal_losses_do_not_show_that_a_batch_can_be_split(build):
    """At first KTO's loss is 0.5 for each row, which hides the statistic that it takes over the batch."""
    columns = {"prompt": sentences(), "completion": pairs()["chosen"], "label": [i % 2 == 0 for i in range(22)]}
    built = failing(build("KTO", columns), lambda output: len(output) > 2 and torch.is_grad_enabled())
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        built.train()
    assert "split: its loss is not a sum or mean over rows" in finding("oom-fatal")["action"]
