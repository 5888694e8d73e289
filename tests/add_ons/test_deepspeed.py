"""DeepSpeed on two ranks."""

import time

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState

from observatory import NonFiniteError
from tests.add_ons.zero import Mean, Plain, trained, trainer, weights
from tests.distributed.test_operator_retry import PLAN, assert_recovered_alone, with_and_without_errors
from tests.guards.test_updates import ONE_SGD_STEP, is_finite
from tests.support import toys
from tests.support.processes import on_ranks
from tests.support.scripts import accelerate_loop, installed
from tests.support.toys import distance, finding, findings, llama, logged, recorded, report, rows, text, warnings

NAN = float("nan")


def on_rank_one(factor, calls):
    return lambda call: factor if dist.get_rank() == 1 and call in calls else 1


def stock_and_ours(stage):
    def run(ours):
        plan = {"accumulate": 2, "num_train_epochs": 2, "logging_steps": 1, "save_steps": 4}
        evaluating = {"eval_strategy": "epoch", "init": {"eval_dataset": text(4, 8)}}
        built = trained(stage, llama(1, 16, dropout=0.1), text(32, 8), ours=ours, **plan | evaluating)
        return weights(built), logged(built, "loss"), logged(built, "eval_loss")

    return run(False), run(True)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_healthy_run_is_untouched_and_counted(stage):
    (right, *right_logs), (got, *logs) = on_ranks(stock_and_ours, stage)[0]
    assert (distance(got, right), logs) == (0, right_logs)
    assert [report()[key] for key in ("steps", "samples", "tokens", "epochs")] == [8, 64, 512, 2]
    assert warnings() == []
    assert not any("Pass the callback" in found["advice"] for found in findings("correction-unavailable"))
    whole = sum(weight.nbytes for weight in right.values())
    assert recorded("placement")[0]["placement"]["places"] == {"host": whole // 2 if stage == 3 else whole}


class SlowSgd(torch.optim.SGD):
    def step(self, closure=None):
        time.sleep(0.2)
        return super().step(closure)


def with_a_slow_optimizer():
    trained(2, Plain(), rows(24), accumulate=2, init={"optimizer_cls_and_kwargs": (SlowSgd, {"lr": 0.01})})


def test_the_update_inside_backward_is_booked_to_the_optimizer():
    on_ranks(with_a_slow_optimizer)
    assert report()["seconds"]["optimizer"] >= 3 * 0.2


def resumed(stage, out):
    def run(**options):
        return weights(trained(stage, llama(1, 16, dropout=0.1), text(32, 8), num_train_epochs=2, **options))

    whole = run(out=out, save_steps=4)
    dist.barrier()
    return distance(run(resume=out / "checkpoint-8"), whole)


@pytest.mark.parametrize("stage", [2, 3])
def test_its_checkpoints_count_as_whole_and_resume(tmp_path, stage):
    assert on_ranks(resumed, stage, tmp_path) == [0, 0]
    assert (warnings(), finding("resumed")["evidence"]["checkpoint_step"]) == ([], 8)


def one_bad_step(stage):
    return is_finite(weights(trained(stage, Plain(on_rank_one(NAN, [3])), rows(24))))


@pytest.mark.parametrize("stage", [2, 3])
def test_an_update_that_it_skips_is_named_and_not_counted(stage):
    assert on_ranks(one_bad_step, stage) == [True] * 2
    assert (finding("nonfinite-gradients")["step"], report()["samples"]) == (3, 20)
    assert "DeepSpeed skipped" in finding("nonfinite-gradients")["action"]


def bad_from_step_three(fp16):
    config = {"fp16": {"enabled": fp16, "loss_scale": 1}}
    built = trainer(2, Plain(on_rank_one(NAN, range(3, 99))), rows(4 * 50), config=config, fp16=fp16)
    with pytest.raises(NonFiniteError):
        built.train()
    return built.state.global_step


@pytest.mark.parametrize(("fp16", "last_step"), [(False, 6), (True, 36)])
def test_a_run_whose_updates_it_skips_for_good_is_stopped(fp16, last_step):
    assert on_ranks(bad_from_step_three, fp16) == [last_step] * 2
    assert finding("training-diverged")["ranks"] == [0, 1]


def spoiled_after_step_three(stage, out):
    def spoil(step, control):
        if step == 3 and dist.get_rank() == 1:
            weight = built.model.hidden.weight
            getattr(weight, "ds_tensor", weight).data.view(-1)[0] = NAN

    plan = {"out": out, "save_steps": 1, "save_total_limit": 1, "max_steps": 3}
    built = trainer(stage, Plain(), rows(24), toys.AfterStep(spoil), **plan)
    built.train()


@pytest.mark.parametrize("stage", [2, 3])
def test_a_nan_checkpoint_does_not_displace_the_last_good_one(tmp_path, stage):
    on_ranks(spoiled_after_step_three, stage, tmp_path / "out")
    kept = sorted(path.relative_to(tmp_path / "out").as_posix() for path in tmp_path.rglob("checkpoint-*"))
    assert kept == ["_nonfinite/checkpoint-3", "checkpoint-2"]
    assert "nonfinite-weights" in warnings()


def with_nan_in_the_padding(out):
    def spoil(step, control):
        if dist.get_rank() == 1:  # five weights are two shards of three
            built.model.hidden.weight.ds_tensor.data[-1] = NAN

    built = trainer(3, Plain(), rows(24), toys.AfterStep(spoil), out=out, save_steps=1, max_steps=1)
    built.train()


def test_the_padding_of_a_shard_is_no_weight(tmp_path):
    on_ranks(with_nan_in_the_padding, tmp_path)
    assert (warnings(), (tmp_path / "checkpoint-1").is_dir()) == ([], True)


def with_an_unused_layer(stage):
    built = trained(stage, Plain(unused=True), rows(16))
    hooks = (hook for w in built.model.parameters() for hook in (w._post_accumulate_grad_hooks or {}).values())
    return [hook for hook in hooks if "observatory" in getattr(hook, "func", hook).__module__]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_layer_that_gets_no_gradient_is_named(stage):
    assert on_ranks(with_an_unused_layer, stage) == [[], []]
    evidence = finding("parameters-without-gradient")["evidence"]
    assert (evidence["parameters"], evidence["elements"]) == (["unused.weight", "unused.bias"], 12)


def mean_loss(stage):
    plan = ONE_SGD_STEP | {"accumulate": 2, "max_steps": 2, "learning_rate": 0.1}
    right = weights(trained(stage, Plain(), rows(16), ours=False, **plan))
    return distance(weights(trained(stage, Mean(), rows(16), **plan)), right)


@pytest.mark.parametrize("stage", [2, 3])
def test_an_inflated_gradient_is_corrected(stage):
    assert max(on_ranks(mean_loss, stage)) < 1e-6
    assert finding("gradient-inflated")["ranks"] == [0, 1]


class SkipsEmptyBatches(Mean):
    def forward(self, x, labels=None, **kwargs):
        loss = super().forward(x, labels)["loss"]
        is_empty = dist.get_rank() == 1 and self.calls == 1
        return {"loss": loss * 1e-9 if is_empty else loss / kwargs["num_items_in_batch"]}


def dividing_on_one_rank_only():
    return distance(
        *(weights(trained(3, SkipsEmptyBatches(), rows(16), accumulate=2, ours=ours)) for ours in (False, True))
    )


def test_a_rank_that_alone_suspects_the_loss_does_not_divide_it():
    assert (on_ranks(dividing_on_one_rank_only), warnings()) == ([0, 0], [])


def out_of_memory_on_one_rank():
    def spoil(call):
        if call == 3 and dist.get_rank() == 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return 1

    with pytest.raises(RuntimeError) as raised:
        trained(3, Plain(spoil), rows(24))
    return raised.type


def test_one_ranks_oom_ends_all_and_is_explained():
    assert on_ranks(out_of_memory_on_one_rank)[1] is torch.OutOfMemoryError
    own = next(found for found in findings("oom-fatal") if found["ranks"] == [1])
    assert "DeepSpeed owns the step" in own["action"]
    assert own["evidence"]["weights_bytes"] == 4 * (2 + 2 + 2 + 0)  # what is left of 5, 5, 5 and 1 for rank 1


def in_an_accelerate_loop(stage):
    def run():
        AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.PartialState(backend="gloo")
        plugin = accelerate.DeepSpeedPlugin(zero_stage=stage, gradient_accumulation_steps=2, gradient_clipping=1.0)
        plugin.deepspeed_config["zero_optimization"] |= {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
        return toys.weights(accelerate_loop(Plain(), rows(32), accumulate=2, deepspeed_plugin=plugin))

    stock = run()
    with installed():
        return distance(run(), stock)


def test_an_accelerate_loop_is_untouched_and_counted():
    assert on_ranks(in_an_accelerate_loop, 2) == [0, 0]
    assert ([report()[key] for key in ("steps", "samples")], report()["loss"] > 0, warnings()) == ([4, 32], True, [])


def with_errors_in_one_ranks_operators(stage):
    return with_and_without_errors(
        lambda ours: weights(trained(stage, llama(2, 16, 0.1), text(32, 8), ours=ours, **PLAN)).values()
    )


@pytest.mark.parametrize("stage", [2, 3])
def test_one_rank_retries_its_operators_alone(stage):
    assert_recovered_alone(on_ranks(with_errors_in_one_ranks_operators, stage))
