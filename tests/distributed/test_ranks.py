"""Several ranks are one run, and nothing that one rank does strands another."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback

from observatory import NonFiniteError
from tests.guards.test_updates import ONE_SGD_STEP
from tests.integrations.transformers.test_loss_weight import TakesKeywords, counted, in_stages, mean
from tests.integrations.transformers.test_resume import KINDS
from tests.support.processes import DDP, on_ranks
from tests.support.toys import (
    ROUNDS_DOWN,
    Normed,
    Toy,
    distance,
    finding,
    findings,
    llama,
    pictures,
    report,
    rows,
    stop_at,
    text,
    times_seen,
    trained,
    trainer,
    warnings,
    weights,
)

OOM = "CUDA out of memory."


def train_toy(n, stop=None, **options):
    built = trained(Toy(), rows(n), *([stop_at(stop)] if stop else []), **DDP, **options)
    return built.state.global_step, built.model.seen


def five_batches_each():
    return train_toy(20, accumulate=2, num_train_epochs=3)


def test_ranks_add_up_to_one_run_of_the_right_length():
    results = on_ranks(five_batches_each)
    assert ([step for step, _ in results], times_seen(*(seen for _, seen in results))) == ([9, 9], {3: 20})
    assert [report()[key] for key in ("steps", "samples", "epochs", "ranks")] == [9, 60, 3, [0, 1]]
    assert len(os.listdir(os.environ["OBSERVATORY_DIR"])) == 1
    assert all(found["ranks"] == [0, 1] for found in findings("steps-miscounted"))


def resume_from_each_step(kind, out):
    data, options = KINDS[kind]
    plan = {"accumulate": 2, "max_steps": 5, "batch": 1} | DDP | options
    whole = trained(Toy(dropout=0.3), data(), out=out, save_steps=1, **plan)
    dist.barrier()
    resumed = (trained(Toy(dropout=0.3), data(), resume=out / f"checkpoint-{step}", **plan) for step in range(1, 5))
    return [distance(run, whole) for run in resumed]


@pytest.mark.parametrize("kind", ["random rows", "stream"])
def test_a_resume_on_two_ranks_is_bit_identical(tmp_path, kind):
    assert on_ranks(resume_from_each_step, kind, tmp_path) == [[0] * 4] * 2


def first_part(out, ours):
    return train_toy(48, stop=3, out=out, num_train_epochs=2, ours=ours)[1]


def second_part(out):
    return train_toy(48, out=out, num_train_epochs=2, resume=True)[1]


@pytest.mark.parametrize("written_by_us", [True, False])
def test_from_two_ranks_to_one_no_row_is_lost(tmp_path, written_by_us):
    seen = on_ranks(first_part, tmp_path, written_by_us)
    last = trained(Toy(), rows(48), out=tmp_path, num_train_epochs=2, resume=True)
    assert times_seen(*seen, last.model.seen) == {2: 48}


def test_from_one_rank_to_two_no_row_is_lost(tmp_path):
    first = trained(Toy(), rows(48), stop_at(4), out=tmp_path, num_train_epochs=2)
    assert times_seen(first.model.seen, *on_ranks(second_part, tmp_path)) == {2: 48}


def mean_loss_on_two_ranks():
    return weights(
        trained(TakesKeywords(), rows(8), accumulate=2, average_tokens_across_devices=True, **ONE_SGD_STEP, **DDP)
    )


def test_the_gradient_is_not_inflated_by_the_number_of_ranks_either():
    [got, _] = on_ranks(mean_loss_on_two_ranks)
    assert finding("gradient-inflated")["evidence"]["factor"] == 4
    assert distance(got, trained(Toy(), rows(8), batch=8, ours=False, **ONE_SGD_STEP)) < 1e-6


def halving_in_a_communication_hook():
    def halved(state, bucket):
        bucket.buffer().div_(4)
        return torch.distributed.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda f: f.value()[0])

    class Registering(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            built.model_wrapped.register_comm_hook(None, halved)

    options = {"accumulate": 2, "average_tokens_across_devices": False}
    built = trainer(TakesKeywords(), rows(8), Registering(), **options, **ONE_SGD_STEP, **DDP)
    built.train()
    return weights(built)


def test_a_gradient_that_a_communication_hook_divides_is_not_divided_again():
    [got, _] = on_ranks(halving_in_a_communication_hook)
    assert distance(got, trained(Toy(), rows(8), batch=8, ours=False, **ONE_SGD_STEP)) < 1e-6


def by_hand(errors, items):
    return errors.mean() / 2


def three_forms_on_two_ranks():
    return weights(in_stages(mean, counted, by_hand, accumulate=2, average_tokens_across_devices=False, **DDP))


def test_the_form_of_a_loss_is_seen_through_ddp():
    [got, _] = on_ranks(three_forms_on_two_ranks)
    assert distance(got, in_stages(mean, mean, mean, batch=8, ours=False)) < 1e-6


class TimesTheRanks(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs)["loss"] * self.args.world_size


def with_a_factor_of_its_own(ours):
    return weights(trained(TakesKeywords(), rows(8), kind=TimesTheRanks, ours=ours, **ONE_SGD_STEP, **DDP))


def test_a_loss_that_the_script_multiplies_by_the_ranks_keeps_its_scale():
    assert distance(*(on_ranks(with_a_factor_of_its_own, ours)[0] for ours in (False, True))) == 0


def nan_on_one_rank():
    def spoil(model, x, loss):
        return loss * float("nan") if dist.get_rank() == 1 and len(model.seen) >= 4 else loss

    built = trainer(Toy(spoil), rows(80), **DDP)
    with pytest.raises(NonFiniteError):
        built.train()
    return built.state.global_step, all(tensor.isfinite().all() for tensor in weights(built).values())


def test_one_ranks_nan_is_skipped_by_all_and_stops_all():
    assert on_ranks(nan_on_one_rank) == [(6, True)] * 2
    assert (finding("nonfinite-loss")["ranks"], finding("training-diverged")["ranks"]) == ([1], [0, 1])


def failing(model, module, when, calls):
    """Makes rank 1 run out of memory in the given calls of a module, in its forward or its backward pass."""
    count = [0]

    def hook(*_):
        count[0] += 1
        if dist.get_rank() == 1 and count[0] in calls:
            raise torch.OutOfMemoryError(OOM)

    def on_output(module, inputs, output):
        if output.requires_grad:
            output.register_hook(hook)

    target = model.get_submodule(module)
    target.register_forward_hook(on_output) if when == "backward" else target.register_forward_pre_hook(hook)
    return model


def with_and_without_oom(unused, when, calls, accumulate=2):
    plan = {"accumulate": accumulate, "ddp_find_unused_parameters": unused} | DDP

    def run(calls):
        model = failing(llama(dropout=0.1), "model.layers.0.mlp", when, calls)
        return weights(trained(model, text(32, 16), **plan))

    return distance(run(()), run(calls))


@pytest.mark.parametrize("unused", [True, False])
@pytest.mark.parametrize(
    ("when", "calls"),
    [
        ("forward", (1,)),
        ("forward", (4, 5)),
        ("backward", (2,)),
        ("backward", (3,)),
        ("backward", (6,)),
        ("backward", (6, 8)),
    ],
)
@pytest.mark.thinned
def test_one_ranks_oom_before_the_all_reduce_is_recovered(unused, when, calls):
    assert on_ranks(with_and_without_oom, unused, when, calls) == [0, 0]
    assert (finding("oom-recovered")["ranks"], report()["status"]) == ([1], "finished")


def test_the_replay_of_several_earlier_batches_is_exact():
    assert on_ranks(with_and_without_oom, False, "backward", (6,), 3) == [0, 0]
    assert finding("oom-recovered")["evidence"]["exact"]


def batch_norm_with_and_without_oom():
    def run(calls):
        return weights(trained(failing(Normed(), "head", "forward", calls), pictures(32), accumulate=2, **DDP))

    return distance(run(()), run((3,)))


def test_a_replay_does_not_broadcast_the_buffers_again():
    assert on_ranks(batch_norm_with_and_without_oom)[0] == 0


def split_on_one_rank():
    def too_large(module, args, kwargs):
        if dist.get_rank() == 1 and module.training and len(kwargs["input_ids"]) > 2:
            raise torch.OutOfMemoryError(OOM)

    plan = {"batch": 4, "accumulate": 2, "optim": "sgd"} | DDP
    right, model = trained(llama(), text(32, 16), **plan), llama()
    model.register_forward_pre_hook(too_large, with_kwargs=True)
    return distance(trained(model, text(32, 16), **plan), right)


def test_one_rank_can_split_its_batches_alone():
    assert max(on_ranks(split_on_one_rank)) < 1e-6
    assert "split" in finding("oom-recovered")["evidence"]["remedies"]


def limited(model, training, fits=2):
    def too_large(module, args, kwargs):
        if dist.get_rank() == 1 and module.training == training and len(kwargs["labels"]) > fits:
            raise torch.OutOfMemoryError(OOM)

    model.register_forward_pre_hook(too_large, with_kwargs=True)
    return model


def evaluate_in_parts_on_one_rank():
    def loss(fits):
        built = trainer(limited(llama(1, 16), False, fits), None, average_tokens_across_devices=True, **DDP)
        return built.evaluate(text(21, 16))["eval_loss"]

    return loss(2) / loss(8)


def test_one_rank_can_evaluate_in_parts_alone():
    assert on_ranks(evaluate_in_parts_on_one_rank) == pytest.approx([1, 1], rel=1e-6)


class SharesItsLoss(Toy):
    def forward(self, x, labels=None):
        dist.all_reduce(total := x.sum())
        return {"loss": super().forward(x, labels)["loss"] * total}


def too_large_with_a_collective(training):
    built = trainer(limited(SharesItsLoss(), training), rows(32), batch=4, **DDP)
    with pytest.raises(RuntimeError) as raised:
        built.train() if training else built.evaluate(rows(32))
    return raised.type


@pytest.mark.parametrize("training", [True, False])
def test_one_rank_does_not_split_a_batch_whose_loss_talks_to_the_others(training):
    assert on_ranks(too_large_with_a_collective, training)[1] is torch.OutOfMemoryError
    assert any("other ranks" in found["action"].partition("No remedy")[2] for found in findings("oom-fatal"))


def late_oom(folder):
    model = failing(llama(), "model.embed_tokens", "backward", (3,))
    built = trainer(model, text(32, 16), ddp_bucket_cap_mb=1e-6, ddp_find_unused_parameters=False, **DDP)
    with pytest.raises(RuntimeError) as raised:
        built.train()
    live_on_until_all_are_out(folder)
    return raised.type


def live_on_until_all_are_out(folder):
    """As a rank would in a notebook or behind a handler. Were it to end, that alone would free the others."""
    (folder / f"out-{dist.get_rank()}").touch()
    while len(list(folder.glob("out-*"))) < dist.get_world_size():
        time.sleep(0.05)


@pytest.mark.parametrize("world", [2, pytest.param(4, marks=pytest.mark.newest_only)])
def test_a_later_oom_ends_all_ranks_and_names_the_one(world, tmp_path):
    assert on_ranks(late_oom, tmp_path, world=world)[1] is torch.OutOfMemoryError
    named = sorted((found["ranks"], found["evidence"]["rank"]) for found in findings("oom-fatal"))
    assert named == [([0, *range(2, world)], 1), ([1], 1)]


def oom_with_an_abort_that_blocks():
    def abort(group):
        written.append([found["ranks"] for found in findings("oom-fatal")])
        threading.Event().wait()

    written = []
    dist.ProcessGroup.abort = abort  # as NCCL's can
    model = failing(llama(), "model.embed_tokens", "backward", (3,))
    with pytest.raises(RuntimeError):
        trained(model, text(32, 16), ddp_bucket_cap_mb=1e-6, ddp_find_unused_parameters=False, **DDP)
    return written


def test_an_abort_that_blocks_holds_back_neither_the_finding_nor_the_error():
    assert [1] in on_ranks(oom_with_an_abort_that_blocks)[1][0]


def oom_with_a_transfer_under_way(folder):
    total = torch.ones(1 << 20)

    def transfer(module, args):
        if dist.get_rank() == 1:
            dist.all_reduce(total, async_op=True)
            raise torch.OutOfMemoryError(OOM)
        time.sleep(0.3)
        dist.all_reduce(total)

    built = trainer(Toy(), rows(32), **DDP)
    built.model.register_forward_pre_hook(transfer)
    with pytest.raises(RuntimeError):
        built.train()
    live_on_until_all_are_out(folder)
    return total.min().item()


def test_a_failing_rank_lets_its_transfers_end_before_it_frees_the_others(tmp_path):
    """gloo may never wake a rank whose connection was cut in mid-transfer."""
    assert on_ranks(oom_with_a_transfer_under_way, tmp_path) == [2, 2]


def too_slow_on_one_rank(out):
    def slow_in_parts(module, args, kwargs):
        if dist.get_rank() == 1 and built.state.global_step >= 4 and module.training:
            if len(kwargs["input_ids"]) > 2:
                raise torch.OutOfMemoryError(OOM)
            time.sleep(0.3)

    built = trainer(llama(), text(160, 16), batch=4, out=out, ours={"max_slowdown": 2}, **DDP)
    built.model.register_forward_pre_hook(slow_in_parts, with_kwargs=True)
    return built.train().global_step


def test_max_slowdown_stops_all_ranks_at_one_step(tmp_path):
    assert on_ranks(too_slow_on_one_rank, tmp_path) == [9, 9]
    assert (tmp_path / "checkpoint-9/trainer_state.json").exists()
    assert "steps-off-plan" not in warnings()


def with_uneven_batches():
    plan = {"accumulate": 2, "num_train_epochs": 2, "accelerator_config": {"even_batches": False}} | DDP
    return [trained(Toy(), rows(18), ours=ours, **plan).state.global_step for ours in (False, True)]


@pytest.mark.skipif(not ROUNDS_DOWN, reason="a Trainer that does not round down hangs here")
def test_steps_are_not_corrected_where_the_ranks_would_come_to_other_totals():
    assert on_ranks(with_uneven_batches) == [[4, 4]] * 2
    assert "even_batches" in finding("correction-unavailable")["advice"]


def with_an_empty_first_batch_on_one_rank():
    def loss(errors, items):
        calls.append(1)
        return errors.mean() * 0 if dist.get_rank() == 1 and len(calls) == 1 else errors.mean()

    calls = []
    in_stages(loss, accumulate=2, average_tokens_across_devices=False, **DDP)


def test_a_batch_that_is_left_out_does_not_decide_the_weight_of_the_loss():
    on_ranks(with_an_empty_first_batch_on_one_rank)
    assert [(found["ranks"], found["corrected"]) for found in findings("gradient-inflated")] == [([0, 1], True)]
