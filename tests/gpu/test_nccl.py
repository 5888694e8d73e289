"""Two ranks over NCCL, as two nodes that share the one GPU."""

import functools
import itertools
import signal
import time

import pytest
import torch
import torch.distributed as dist

from observatory import NonFiniteError
from tests.gpu.sizes import ON_DEVICE, gpu, limit, roomy, run, size, train
from tests.support import processes
from tests.support.toys import Toy, distance, finding, findings, llama, report, rows, stop_at, text, trainer, warnings

pytestmark = pytest.mark.gpu
BACKEND = size("nccl", "hccl")
on_ranks = functools.partial(processes.on_ranks, backend=BACKEND)
SMALL = {"model": lambda: llama(dropout=0.1), "data": text(64, 16), "batch": 2}


def healthy(options):
    torch.use_deterministic_algorithms(True)
    return distance(roomy(**SMALL | options)[0], run(**SMALL | options))


@pytest.mark.parametrize("options", [{"bf16": True}, {"fp16": True}], ids=["bf16", "fp16"])
def test_a_healthy_run_is_untouched_and_measured(options):
    assert on_ranks(healthy, options) == [0, 0]
    assert ([report()[key] for key in ("steps", "tokens", "ranks")], warnings()) == ([4, 32 * 16, [0, 1]], [])


def one_is_short(settings):
    torch.use_deterministic_algorithms(True)
    right, peak = roomy()
    limit(0.6 * peak if dist.get_rank() else None)
    return distance(run(ours=settings), right)


@pytest.mark.parametrize("settings", [{}, {"disable": "retry-operator"}], ids=["retry", "replay"])
def test_one_rank_recovers_alone(settings):
    assert on_ranks(one_is_short, settings) == [0, 0]
    assert (finding("oom-recovered")["ranks"], report()["status"]) == ([1], "finished")


def one_shard_is_short(version):
    def shards(ours):
        built = train(ours=ours, fsdp="full_shard auto_wrap", fsdp_config={"version": version}, accumulate=1)
        return torch.cat([getattr(w, "_local_tensor", w).detach().flatten().cpu() for w in built.model.parameters()])

    torch.use_deterministic_algorithms(True)
    limit(None)
    right = shards(False)
    limit(0.6 * gpu.max_memory_allocated() if dist.get_rank() else None)
    return torch.equal(shards({"disable": "sliced-loss"}), right)


@pytest.mark.parametrize("version", [1, 2])
def test_under_fsdp_one_rank_retries_its_operators_alone(version):
    assert on_ranks(one_shard_is_short, version) == [True, True]
    found = finding("oom-recovered")
    assert (found["ranks"], found["evidence"]["remedies"]) == ([1], ["retry-operator", "offload-activations"])


def resumed(out):
    torch.use_deterministic_algorithms(True)
    options = SMALL | {"data": text(20, 16), "max_steps": 7, "save_on_each_node": False}
    right = run(**options)
    run(stop_at(4), out=out, **options)
    dist.barrier()
    return distance(run(out=out, resume=True, **options), right)


def test_a_resume_is_bit_identical(tmp_path):
    assert on_ranks(resumed, tmp_path) == [0, 0]


def nan_on_one_rank():
    model = Toy(lambda model, x, loss: loss * float("nan") if dist.get_rank() == 1 and len(model.seen) >= 4 else loss)
    built = trainer(model, rows(80), optim="adamw_torch_fused", **ON_DEVICE)
    with pytest.raises(NonFiniteError):
        built.train()
    return built.state.global_step, all(weight.isfinite().all() for weight in model.parameters())


def test_one_ranks_nan_is_skipped_by_all_and_stops_all_at_one_step():
    assert on_ranks(nan_on_one_rank) == [(8, True)] * 2
    assert (finding("nonfinite-loss")["ranks"], finding("training-diverged")["ranks"]) == ([1], [0, 1])


def one_is_slow():
    model = Toy(lambda model, x, loss: time.sleep(0.1 * dist.get_rank()) or loss)
    train(model=lambda: model, data=rows(160), batch=2, accumulate=1, max_steps=40)


@pytest.mark.cuda_only  # the simulated all-reduce blocks inside the backward pass
def test_a_straggler_is_named():
    on_ranks(one_is_slow)
    assert finding("straggler")["evidence"]["rank"] == 1


def late_oom():
    def fail(gradient):
        if dist.get_rank() == 1 and next(calls) == 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def on_output(module, inputs, output):
        output.register_hook(fail)

    model, calls = llama(), itertools.count(1)
    model.model.embed_tokens.register_forward_hook(on_output)
    options = {"ddp_bucket_cap_mb": 1e-6, "ddp_find_unused_parameters": False, "use_cpu": False}
    with pytest.raises(torch.OutOfMemoryError if dist.get_rank() else RuntimeError):
        trainer(model, text(32, 16), **options).train()


def test_an_oom_after_the_first_all_reduce_ends_both_ranks():
    """NCCL's watchdog may abort the rank that has lost its peer. A rank that hangs ends with code 1."""
    _, ranks = processes.start(late_oom, world=2, backend=BACKEND)
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] in ([0, 0], [size(-signal.SIGABRT, 0), 0])
    assert {found["evidence"]["rank"] for found in findings("oom-fatal")} == {1}


def sharded(version):
    def shards(ours, bad_call=None):
        def spoil(module, inputs, output):
            calls.append(1)
            return output * float("nan") if len(calls) == bad_call and dist.get_rank() == 1 else output

        model, calls = llama(), []
        model.model.layers[0].mlp.register_forward_hook(spoil)
        options = {"fsdp": "full_shard auto_wrap", "fsdp_config": {"version": version}, "accumulate": 1}
        built = train(ours=ours, **SMALL | {"model": lambda: model} | options)
        return torch.cat([getattr(w, "_local_tensor", w).detach().flatten() for w in built.model.parameters()])

    torch.use_deterministic_algorithms(True)
    return torch.equal(shards(False), shards(True)), bool(shards(True, bad_call=2).isfinite().all())


@pytest.mark.parametrize("version", [1, 2])
def test_fsdp_is_untouched_and_its_nan_is_skipped(version):
    assert on_ranks(sharded, version) == [(True, True)] * 2
    assert (finding("nonfinite-gradients")["step"], report()["skipped_steps"]) == (2, 1)
    assert set(warnings()) == {"nonfinite-gradients", "nonfinite-loss"}
