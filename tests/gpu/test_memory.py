"""The CUDA allocator's own out-of-memory errors. The oracle is a stock Trainer with the whole device."""

import functools
import gc
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import observatory
from tests.gpu.sizes import DEVICE, HEAVY, LENGTH, SIMULATED, WEIGHTS, deep, gpu, heavy, limit, roomy, run, size, train
from tests.support import processes
from tests.support.short_of_memory import in_accelerate, in_trainer
from tests.support.toys import (
    MIB,
    AfterStep,
    Normed,
    distance,
    finding,
    findings,
    llama,
    pictures,
    report,
    text,
    trainer,
    warnings,
)

pytestmark = pytest.mark.gpu
RUNGS = {"checkpointing", "offload-activations", "offload-optimizer", "offload-weights", "split"}
RUNGS |= {"retry-operator", "sliced-loss", "fused-loss"}
RETRIED = ["retry-operator", "offload-activations"]


def only(*rungs):
    return {"disable": RUNGS - set(rungs)}


def remedies():
    return findings("oom-recovered")[-1]["evidence"]["remedies"]


@pytest.mark.parametrize("rung", ["checkpointing", "offload-activations"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bf16": True, "optim": "adamw_torch"},
        {"fp16": True},
    ],
    ids=["decoder", "bf16", "fp16"],
)
def test_a_step_that_does_not_fit_ends_bit_identical(options, rung):
    right, peak = roomy(**options)
    limit(0.6 * peak)
    assert distance(run(ours=only(rung), **options), right) == 0
    evidence = finding("oom-recovered")["evidence"]
    assert (remedies(), evidence["exact"], evidence["requested_bytes"] > size(MIB, 0)) == ([rung], True, True)
    assert evidence["capacity_bytes"] == pytest.approx(0.6 * peak, rel=0.01)


@pytest.mark.parametrize("share", [0.9, 0.6])
@pytest.mark.parametrize("loop", [functools.partial(in_trainer, use_cpu=False), in_accelerate], ids=["Trainer", "own"])
def test_operator_retry_and_the_side_stream_end_bit_identical(loop, share):
    """From the second step on, activations go through pinned memory while the next layer computes."""
    limit(None)
    right = loop(deep(), text(96, LENGTH), 16, False)
    limit(share * gpu.max_memory_allocated())
    assert (distance(loop(deep(), text(96, LENGTH), 16, only(*RETRIED)), right), remedies()) == (0, RETRIED)


def convolutions(rung, share):
    """In a process of its own, which keeps whatever algorithm cuDNN falls back to."""
    torch.use_deterministic_algorithms(True)
    options = {"model": lambda: Normed(8, size(64, 8)), "data": pictures(128, size(128, 16))}
    right, peak = roomy(**options)
    limit(share * peak)
    return distance(run(ours=only(rung), **options), right)


@pytest.mark.parametrize(
    ("rung", "share"), [("checkpointing", 0.6), ("checkpointing", 0.8), ("offload-activations", 0.6)]
)
def test_convolutions_end_bit_identical_or_the_change_of_kernel_is_named(rung, share):
    difference = processes.apart(convolutions, rung, share)
    assert difference < 1e-3 if findings("kernel-changed") else difference == 0


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adamw_torch", "rmsprop"])
def test_optimizer_state_is_paged_through_the_device(optim):
    right, peak = roomy(optim=optim, **HEAVY)
    limit(0.75 * peak)
    assert (distance(run(optim=optim, **HEAVY), right), remedies()) == (0, ["offload-optimizer"])


def test_a_split_batch_gives_the_same_weights_but_for_rounding():
    options = {"model": lambda: llama(size(8, 4), size(256, 16)), "optim": "sgd", "learning_rate": 0.1}
    right, peak = roomy(**options)
    limit(0.3 * peak)
    assert distance(run(ours=only("split"), **options), right) < 1e-6


def test_an_evaluation_that_does_not_fit_gives_the_same_metrics():
    def evaluate(ours):
        init = {"compute_metrics": lambda result: {"sum": int(result.predictions.sum())}}
        init["preprocess_logits_for_metrics"] = lambda logits, labels: logits.argmax(-1)
        built = trainer(
            llama(vocab=size(32768, 1024)), None, per_device_eval_batch_size=64, init=init, ours=ours, use_cpu=False
        )
        return [built.evaluate(text(100, size(128, 16)))[key] for key in ("eval_loss", "eval_sum")]

    right = evaluate(False)
    limit(0.4 * gpu.max_memory_allocated())
    assert evaluate(True) == pytest.approx(right, rel=1e-4)
    assert finding("oom-recovered")["evidence"]["phase"] == "evaluate"


def test_garbage_is_reclaimed_before_it_causes_an_error():
    def validate(step, control):
        if step == 1:
            gpu.empty_cache()
            cycle = [torch.empty(peak // 2, dtype=torch.uint8, device=DEVICE)]
            cycle.append(cycle)
            gc.collect()

    right, peak = roomy()
    limit(1.3 * peak)
    assert distance(run(AfterStep(validate)), right) == 0
    assert finding("memory-reclaimed")["evidence"]["freed_bytes"] == pytest.approx(peak / 2, rel=0.02)
    assert (report()["device_memory"]["ooms"], warnings()) == (0, [])


def test_a_leak_is_named_with_its_rate():
    held = []
    leak = AfterStep(lambda *_: held.append(torch.empty(4 * MIB, dtype=torch.uint8, device=DEVICE)))
    train(leak, model=llama, data=text(64, 8), batch=2, max_steps=60)
    assert finding("memory-leak")["evidence"]["bytes_per_step"] == pytest.approx(4 * MIB, rel=0.05)


def test_a_fatal_error_leaves_a_checkpoint_of_the_last_whole_step(tmp_path):
    right, peak = roomy()
    with pytest.raises(torch.OutOfMemoryError):
        run(AfterStep(lambda step, _: step == 2 and limit(0.3 * peak)), out=tmp_path, ours=only())
    assert "checkpoint-2" in finding("oom-fatal")["action"]
    limit(None)
    assert distance(run(out=tmp_path, resume=True), right) == 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bf16": True},
        {"fp16": True, "optim": "adamw_torch"},
        {"bf16": True, "gradient_checkpointing": True},
        {"optim": "adafactor"},
        {"model": lambda: llama(size(32, 16), size(1024, 128), 0.1).bfloat16()},
    ],
    ids=["fp32", "bf16", "fp16", "checkpointing", "adafactor", "16-bit weights"],
)
def test_a_model_larger_than_the_device_ends_bit_identical(options):
    right, _ = roomy(**HEAVY | options)
    observatory.install()
    limit(0.75 * WEIGHTS)
    assert distance(run(ours={"exact": True}, **HEAVY | options), right) == 0
    assert finding("offload-fallback")["evidence"]["streamed"]


def test_what_device_map_offloads_trains(tmp_path):
    def load(**placement):
        return AutoModelForCausalLM.from_pretrained(tmp_path / "model", attn_implementation="eager", **placement)

    heavy().save_pretrained(tmp_path / "model")
    right, _ = roomy(**HEAVY | {"model": load})
    observatory.install()
    limit(WEIGHTS)
    offloaded = load(device_map="auto", max_memory={0: int(WEIGHTS / 2), "cpu": int(4 * WEIGHTS)})
    assert distance(run(ours=False, **HEAVY | {"model": lambda: offloaded}), right) == 0
    assert "device_map left" in finding("offload-fallback")["message"]
    assert {move["kind"] for move in report()["moves"]} >= {"load", "warmup", "dispatch"}


def test_a_refused_warmup_is_explained(tmp_path):
    heavy().save_pretrained(tmp_path / "model")
    observatory.install()
    limit(WEIGHTS / 2)
    with pytest.raises(torch.OutOfMemoryError):
        AutoModelForCausalLM.from_pretrained(tmp_path / "model", device_map={"": DEVICE})
    assert finding("warmup-failed")["evidence"]["cause"] == "device-full"


def under_another_allocator(configuration):
    torch.use_deterministic_algorithms(True)
    right, peak = roomy()
    limit(0.6 * peak)
    assert distance(run(ours=only(*RETRIED)), right) == 0
    if SIMULATED:
        return
    if configuration.startswith("backend"):
        assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    else:
        assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


@pytest.mark.parametrize("configuration", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_under_another_allocator(configuration):
    """In a new interpreter, since torch chooses its allocator as it is imported."""
    first = size("import tests.support.quiet", "from tests.support import simdev; simdev.install()")
    code = f"{first}; import {__name__} as tests; tests.under_another_allocator({configuration!r})"
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": configuration}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert remedies() == RETRIED


def one_rank_is_short():
    os.environ.update(LOCAL_RANK="0", ACCELERATE_TORCH_DEVICE="cuda:0")  # both share the one GPU
    torch.use_deterministic_algorithms(True)
    right, peak = roomy(**processes.DDP)
    limit(0.6 * peak if dist.get_rank() else None)
    return distance(run(**processes.DDP), right)


@pytest.mark.cuda_only
def test_one_of_two_ranks_recovers_alone():
    assert processes.on_ranks(one_rank_is_short) == [0, 0]
    assert (finding("oom-recovered")["ranks"], report()["ranks"]) == ([1], [0, 1])
