"""A run that is short of memory finishes, with the weights it would have had on a larger device."""

import time

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback

from observatory.engine import steps as engine_steps
from observatory.snapshots.buffers import BufferBackup
from tests.support import simdev
from tests.support.sweep import RECOVERABLE, SETUPS, sweep
from tests.support.toys import (
    AfterStep,
    Normed,
    bert,
    classified,
    distance,
    finding,
    findings,
    llama,
    logged,
    pictures,
    report,
    stop_at,
    text,
    trained,
    trainer,
    warnings,
    weights,
)

pytestmark = pytest.mark.usefixtures("replay_alone")
DEVICE = "npu"
PLAN = {"batch": 8, "accumulate": 2, "max_steps": 3, "optim": "adamw_torch_fused"}
RUNGS = {"checkpointing", "offload-activations", "offload-optimizer", "offload-weights", "split"}
RUNGS |= {"retry-operator", "sliced-loss", "fused-loss"}


def decoder():
    return llama(4, dropout=0.1)


def gpt2():
    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": 64, "n_layer": 4, "n_head": 4}
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(**sizes, attn_implementation="eager", bos_token_id=1, eos_token_id=1))


def heavy():
    """Its memory is mostly weights and optimizer state."""
    return llama(4, 128)


def run(*extra, model=decoder, data=None, **options):
    return weights(trained(model(), data or text(64), *extra, **PLAN | options))


def roomy(*extra, ours=False, **options):
    """The weights and the peak on a large device."""
    simdev.reset()
    return run(*extra, ours=ours, **options), torch.accelerator.max_memory_allocated()


def only(*rungs):
    return {"disable": RUNGS - set(rungs)}


def remedies():
    return findings("oom-recovered")[-1]["evidence"]["remedies"]


def hold(total):
    torch.accelerator.empty_cache()
    return [torch.empty(int(total) // 20, dtype=torch.uint8, device=DEVICE) for _ in range(20)]


@pytest.mark.parametrize("rung", ["checkpointing", "offload-activations"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bf16": True, "optim": "adamw_torch"},
        {"model": gpt2, "optim": "adafactor"},
        {"model": lambda: bert(4, 32, 0.1), "data": classified(64, 64), "accumulate": 1, "optim": "sgd"},
        {"model": lambda: Normed(8), "data": pictures(64, 16)},
    ],
    ids=["decoder", "bf16", "with a cache", "encoder", "batchnorm"],
)
@pytest.mark.thinned
def test_a_step_that_does_not_fit_ends_bit_identical(options, rung):
    right, peak = roomy(**options)
    simdev.reset(0.7 * peak)
    assert distance(run(ours=only(rung), **options), right) == 0
    found = finding("oom-recovered")
    assert (remedies(), found["evidence"]["exact"], report()["samples"] % 24) == ([rung], True, 0)
    assert "per_device_train_batch_size=" in found["advice"] or found["evidence"]["fragmented"]
    cost = finding("remedy-cost")["evidence"]
    assert cost["saved_bytes"] > 0.2 * peak
    assert cost["remedy_seconds"] > 0
    assert ("remain" in finding("remedy-cost")["message"]) == (cost["seconds_to_finish"] > 0)


def test_the_ladder_is_climbed_cheapest_first_and_the_model_is_left_as_it_was():
    right, peak = roomy()
    simdev.reset(0.6 * peak)
    built = trained(decoder(), text(64), **PLAN)
    assert (distance(built, right), remedies(), len(findings("oom-recovered"))) == (0, ["checkpointing"], 1)
    assert not any(getattr(module, "gradient_checkpointing", False) for module in built.model.modules())
    assert report()["device_memory"]["ooms"] == 2


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adamw_torch", "rmsprop"])
def test_optimizer_state_is_paged_through_the_device(optim):
    options = {"model": heavy, "data": text(8, 8), "batch": 1, "optim": optim}
    right, peak = roomy(**options)
    simdev.reset(0.8 * peak)
    assert (distance(run(**options), right), remedies()) == (0, ["offload-optimizer"])
    assert finding("oom-recovered")["evidence"]["phase"] == "optimizer"


def test_a_run_with_paged_state_resumes_on_the_same_small_device(tmp_path):
    options = {"model": heavy, "data": text(8, 8), "batch": 1, "max_steps": 4}
    right, peak = roomy(**options)
    simdev.reset(0.7 * peak)
    run(stop_at(2), out=tmp_path, **options)
    simdev.reset(0.7 * peak)
    assert distance(run(out=tmp_path, resume=True, **options), right) == 0


def test_paged_state_serves_a_second_train_and_the_users_own_step():
    def twice(ours):
        built = trained(heavy(), text(8, 8), ours=ours, **PLAN | {"batch": 1, "lr_scheduler_type": "constant"})
        built.train()
        simdev.resize(4 << 30)
        for weight in built.model.parameters():
            weight.grad = torch.ones_like(weight)
        built.optimizer.step()
        return weights(built)

    right = twice(False)
    simdev.reset(0.7 * torch.accelerator.max_memory_allocated())
    assert distance(twice(True), right) == 0


@pytest.mark.parametrize("model", [lambda: llama(4), gpt2], ids=["summed", "mean"])
def test_a_split_batch_is_weighed_by_its_labelled_tokens(model):
    def without_dropout():
        built = model()
        for module in built.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        return built

    def logs(ours):
        built = trained(without_dropout(), text(64), ours=ours, logging_steps=1, **PLAN | {"optim": "sgd"})
        return weights(built), logged(built, "loss")

    right, losses = logs(False)
    simdev.reset(0.4 * torch.accelerator.max_memory_allocated())
    got, got_losses = logs(only("split"))
    assert distance(got, right) < 1e-6
    assert got_losses == pytest.approx(losses, abs=2e-4)
    found = finding("oom-recovered")
    assert (found["evidence"]["exact"], "inexact" in found["action"]) == (False, True)


def test_a_sum_is_not_taken_for_a_mean_where_one_row_has_all_the_labels():
    data = [row | {"labels": row["input_ids"].clone()} for row in text(4)]
    data[1]["labels"][:] = -100
    options = {"model": lambda: llama(4), "data": data, "batch": 2, "accumulate": 1, "kind": InOrder, "bf16": True}
    options |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 2}
    right, peak = roomy(**options)
    simdev.reset(0.85 * peak)
    assert distance(run(ours=only("split"), **options), right) < 0.05 * distance(llama(4), right)
    assert remedies() == ["split"]


class InOrder(Trainer):
    def _get_train_sampler(self, *args):
        return torch.utils.data.SequentialSampler(self.train_dataset)


class PlainMean(Trainer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.model_accepts_loss_kwargs = False


def test_the_parts_of_a_mean_loss_are_weighed_by_tokens_not_rows():
    options = {"model": lambda: llama(4), "optim": "sgd", "kind": PlainMean, "learning_rate": 0.5}
    right, peak = roomy(**options)
    simdev.reset(0.4 * peak)
    assert distance(run(ours=only("split"), **options), right) < 1e-6


def cross_entropy(weight=None, **options):
    def loss(outputs, labels, num_items_in_batch=None):
        logits = outputs["logits"].float().flatten(0, -2)
        weights = weight and torch.tensor(weight, device=DEVICE)
        return torch.nn.functional.cross_entropy(logits, labels.flatten(), weights, **options)

    return {"compute_loss_func": loss}


def tagged():
    """Its padding is labelled 0."""
    return [row | {"labels": row["labels"].clamp(min=0)} for row in text(8)]


@pytest.mark.parametrize(
    "options",
    [
        {"init": cross_entropy([10.0, 1.0]), "bf16": True},
        {"init": cross_entropy([10.0, 1.0]), "data": [r | {"labels": int(i != 3)} for i, r in enumerate(text(8))]},
        {"init": cross_entropy(ignore_index=0), "bf16": True, "model": lambda: llama(2), "data": tagged()},
    ],
    ids=["class weights", "a rare class", "ignore_index"],
)
def test_the_parts_of_a_cross_entropy_are_weighed_as_it_weighs_its_labels(options):
    plan = {"model": lambda: bert(2, 32), "data": classified(8, 64), "kind": InOrder, "accumulate": 1, "max_steps": 1}
    options = plan | {"optim": "sgd", "max_grad_norm": 0} | options
    right, peak = roomy(**options)
    simdev.reset(0.5 * peak)
    assert distance(run(ours=only("split"), **options), right) < 0.02 * distance(options["model"](), right)
    assert remedies() == ["split"]


def mean_of_rows(outputs, labels, num_items_in_batch=None):
    losses = torch.nn.functional.cross_entropy(outputs["logits"].transpose(1, 2), labels, reduction="none")
    return (losses.sum(1) / (labels != -100).sum(1)).mean()


def longest_first(length=64):
    """As group_by_length has it: the first batch is full, so its rows and its tokens weigh alike."""
    return [row | {"labels": row["input_ids"]} for row in text(8, length)] + text(8, length)


def test_a_weighing_that_like_rows_have_shown_is_tried_again_on_unlike_ones():
    options = {"model": lambda: llama(2), "data": longest_first(), "init": {"compute_loss_func": mean_of_rows}}
    options |= {"kind": InOrder, "accumulate": 1, "max_steps": 2, "optim": "sgd"}
    right, peak = roomy(**options)
    simdev.reset(0.5 * peak)
    assert distance(run(ours=only("split"), **options), right) < 1e-7


def weighted_by_hand(outputs, labels, num_items_in_batch=None):
    weights = 10.0 - 9.0 * labels
    losses = torch.nn.functional.cross_entropy(outputs["logits"].float(), labels, reduction="none")
    return (losses * weights).sum() / weights.sum()


BY_HAND = {"model": lambda: bert(2, 32), "data": classified(64, 64), "init": {"compute_loss_func": weighted_by_hand}}


class Contrastive(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = llama(4).model

    def forward(self, input_ids, labels=None):
        vectors = self.encoder(input_ids).last_hidden_state.mean(1)
        own = torch.arange(len(vectors), device=DEVICE)
        return {"loss": torch.nn.functional.cross_entropy(vectors @ vectors.T, own)}


@pytest.mark.parametrize(
    ("options", "settings", "reason"),
    [
        ({}, {"exact": True}, "settings forbid"),
        ({"model": Contrastive}, {}, "not a sum or mean over rows"),
        (BY_HAND | {"bf16": True}, {}, "not a sum or mean over rows"),
        ({"model": lambda: Normed(8), "data": pictures(64, 16)}, {}, "BatchNorm"),
        ({"data": [r | {"position_ids": torch.arange(64) % 20} for r in text(64)]}, {}, "packed"),
    ],
)
def test_what_cannot_be_split_safely_is_not(options, settings, reason):
    _, peak = roomy(**options)
    simdev.reset(0.6 * peak)
    with pytest.raises(torch.OutOfMemoryError):
        run(ours=only("split") | settings, **options)
    assert reason in finding("oom-fatal")["action"].partition("split: ")[2]


def test_a_rung_that_needs_the_host_checks_its_room():
    _, peak = roomy()
    simdev.reset(0.6 * peak)
    with pytest.raises(torch.OutOfMemoryError):
        run(ours=only("offload-activations") | {"host_memory_limit": "2 MiB"})
    assert "offload-activations: the host has" in finding("oom-fatal")["action"]


def test_a_model_that_checkpointing_does_not_suit_goes_on_to_the_next_rung():
    def in_place():
        model = Normed(8)
        for block in model.blocks:
            block.insert(0, torch.nn.ReLU(inplace=True))
        return model

    options = {"model": in_place, "data": pictures(64, 16)}
    right, peak = roomy(**options)
    simdev.reset(0.7 * peak)
    assert (distance(run(**options), right), remedies()) == (0, ["offload-activations"])


@pytest.mark.newest_only
def test_a_rung_is_lifted_when_the_neighbour_has_gone():
    right, peak = roomy(max_steps=20, model=lambda: llama(2, dropout=0.1))
    simdev.reset(1.3 * peak)
    held = []

    def neighbour(step, _):
        held[:] = hold(0.55 * peak) if step == 3 else held if step < 6 else []

    assert distance(run(AfterStep(neighbour), max_steps=20, model=lambda: llama(2, dropout=0.1)), right) == 0
    assert [found["step"] for found in findings("oom-recovered")] == [4]
    assert (finding("remedy-lifted")["step"], finding("remedy-cost")["evidence"]["estimated"]) == (14, False)


@pytest.mark.newest_only
def test_under_steady_pressure_the_rung_stays():
    options = {"model": lambda: llama(4, 16), "data": text(16, 32), "accumulate": 1, "max_steps": 60}
    _, peak = roomy(**options | {"max_steps": 2})
    simdev.reset(0.7 * peak)
    run(**options)
    assert (len(findings("oom-recovered")), findings("remedy-lifted")) == (1, [])


@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.newest_only
def test_a_slow_rung_is_a_warning_and_max_slowdown_stops_the_run(tmp_path, limit):
    def slow_when_recomputed():
        model = llama(2)
        model.model.layers[0].mlp.register_forward_pre_hook(
            lambda *_: time.sleep(0.5 * (torch._C._current_graph_task_id() >= 0))
        )
        return model

    options = {"model": slow_when_recomputed, "accumulate": 1, "max_steps": 9}
    right, peak = roomy(**options)
    simdev.reset()
    shrink = AfterStep(lambda step, _: step == 3 and (simdev.resize(0.8 * peak), torch.accelerator.empty_cache()))
    run(shrink, out=tmp_path, ours=only("checkpointing") | {"max_slowdown": limit}, **options)
    cost = finding("remedy-cost")
    assert (cost["severity"], cost["evidence"]["seconds_to_finish"] > 1) == ("warning", True)
    assert report()["steps"] == (7 if limit else 9)
    if limit:
        assert finding("slowdown-limit")["severity"] == "error"
        simdev.reset()
        assert distance(run(out=tmp_path, resume=True, **options), right) == 0


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("setup", SETUPS, ids="-".join)
@pytest.mark.thinned
def test_a_sample_of_the_allocations_of_a_step_may_fail(setup, step):
    outcomes = sweep(setup, step, every=47, first=1 + SETUPS.index(setup) * 3 + step, disable="retry-operator")
    assert outcomes["exact"] > 0
    assert not outcomes.keys() & {"wrong", *RECOVERABLE}
    assert "fused" not in setup[1] or "optimizer" not in outcomes


def test_an_fp16_scalers_state_survives_a_replay_from_clipping():
    class BeforeClipping(Trainer):
        def training_step(self, *args):
            loss = super().training_step(*args)
            if self.state.global_step == 1 and self.accelerator.sync_gradients and nth:
                simdev.fail_allocation(nth.pop())
            return loss

    options = {"model": lambda: llama(1, 16, 0.1), "data": text(64, 8), "fp16": True, "kind": BeforeClipping}
    nth = []
    right, _ = roomy(**options)
    nth.append(25)
    assert (distance(run(**options), right), finding("oom-recovered")["evidence"]["phase"]) == (0, "clipping")


def test_a_batch_that_does_not_fit_beside_its_window_waits_on_the_host():
    class Pooled(Normed):
        def forward(self, x, labels=None):
            return super().forward(x[:, :, :4, :4].clone(), labels)

    options = {"model": lambda: Pooled(2, 4), "data": pictures(64, 128), "accumulate": 8, "max_steps": 1}
    right, peak = roomy(**options)
    simdev.reset(0.6 * peak)
    assert (distance(run(**options), right), finding("oom-recovered")["evidence"]["phase"]) == (0, "data")


def test_a_hopeless_case_raises_the_error_users_catch_and_shows_what_holds_the_memory():
    built = trainer(heavy(), text(8), ours={"disable": "offload-weights"}, **PLAN)
    size = sum(weight.nbytes for weight in built.model.parameters())
    simdev.reset(1.5 * size)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        built.train()
    found = finding("oom-fatal")
    assert found["evidence"]["weights_bytes"] == pytest.approx(size, rel=0.01)
    assert {"gradients", "optimizer_state", "activations", "cache"} <= {k[:-6] for k in found["evidence"]}
    assert ("No batch size fits" in found["advice"], report()["status"], vars(raised.value)) == (True, "failed", {})


@pytest.mark.parametrize("model", [decoder, lambda: Normed(8)])
def test_a_fatal_error_leaves_a_checkpoint_of_the_last_whole_step(tmp_path, model):
    class Starve(TrainerCallback):
        def on_substep_end(self, args, state, control, **kwargs):
            if state.global_step == 2:
                torch.accelerator.empty_cache()
                simdev.resize(0)

    options = {"model": model, "max_steps": 4, "data": None if model is decoder else pictures(64, 16)}
    right, _ = roomy(**options)
    with pytest.raises(torch.OutOfMemoryError):
        run(Starve(), out=tmp_path, ours=only(), **options)
    assert "checkpoint-2" in finding("oom-fatal")["action"]
    simdev.reset()
    assert distance(run(out=tmp_path, resume=True, **options), right) == 0


def test_a_fatal_error_leaves_the_checkpoints_of_an_earlier_run(tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.glob("checkpoint-*/*")}

    options = {"model": lambda: llama(1, 16), "data": text(64, 8), "max_steps": 4, "out": tmp_path}
    run(save_steps=2, ours=False, **options | {"learning_rate": 0.5})
    right, before = run(ours=False, **options), files()
    for parent in ("_emergency-1", "_emergency-2"):
        starve = AfterStep(lambda step, _: step == 2 and (torch.accelerator.empty_cache(), simdev.resize(0)))
        with pytest.raises(torch.OutOfMemoryError):
            run(starve, ours=only(), save_total_limit=1, **options)
        assert (files() == before, f"{parent}/checkpoint-2" in finding("oom-fatal")["action"]) == (True, True)
        simdev.reset()
    assert distance(run(resume=tmp_path / "_emergency-1/checkpoint-2", **options), right) == 0


def test_a_full_device_is_not_called_fragmented_once_autograd_has_freed_the_activations():
    def ask_for_more(module, inputs, output):
        output.register_hook(lambda _: torch.empty(peak // 2, dtype=torch.uint8, device=DEVICE))

    _, peak = roomy(max_steps=1)
    simdev.reset(1.1 * peak)
    model = decoder()
    model.lm_head.register_forward_hook(ask_for_more)
    with pytest.raises(torch.OutOfMemoryError):
        run(model=lambda: model, ours=only())
    evidence = finding("oom-fatal")["evidence"]
    assert (evidence["phase"], evidence["fragmented"]) == ("backward", False)
    assert evidence["activations_bytes"] > 0.5 * peak > evidence["cache_bytes"]


def test_a_half_applied_update_is_not_retried_and_not_saved(tmp_path):
    class InTheUpdate(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
            if state.global_step == 1:
                optimizer.optimizer.register_step_pre_hook(lambda *_: simdev.fail_allocation(9))

    with pytest.raises(torch.OutOfMemoryError):
        run(InTheUpdate(), out=tmp_path, optim="adamw_torch")
    assert "half applied" in finding("oom-fatal")["action"]
    assert not list(tmp_path.glob("checkpoint-*"))


def test_a_step_that_holds_an_update_of_its_own_is_not_replayed():
    class Adversarial(Trainer):
        def training_step(self, model, *args):
            torch.optim.SGD(model.parameters(), lr=0).step()
            simdev.fail_allocation(30)
            return super().training_step(model, *args)

    with pytest.raises(torch.OutOfMemoryError):
        run(kind=Adversarial)
    assert "an optimizer has stepped" in finding("oom-fatal")["action"]


def updating_in_backward(update):
    """As in PyTorch's recipe for saving memory."""
    model = decoder()
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)
    return model


def by_an_optimizer(weight):
    torch.optim.SGD([weight], lr=0.1).step()
    weight.grad = None


def by_hand(weight):
    weight.data.sub_(weight.grad, alpha=0.1)
    weight.grad = None


def failing_once(update, in_backward):
    """In the first micro-batch of the second step, and in the middle of the model."""
    model, calls = updating_in_backward(update), []

    def arm(module, inputs, output):
        calls.append(None)
        if len(calls) == 3 and in_backward:
            output.register_hook(lambda _: simdev.fail_allocation(1))
        elif len(calls) == 3:
            simdev.fail_allocation(1)

    model.model.layers[1].mlp.register_forward_hook(arm)
    return model


def test_an_optimizer_that_steps_in_the_backward_pass_is_not_made_to_step_twice(tmp_path):
    with pytest.raises(torch.OutOfMemoryError):
        run(model=lambda: failing_once(by_an_optimizer, in_backward=True), out=tmp_path)
    assert "an optimizer has stepped" in finding("oom-fatal")["action"]
    assert not list(tmp_path.glob("checkpoint-*"))


def test_a_replay_that_runs_gradient_hooks_again_is_inexact(tmp_path):
    run(model=lambda: failing_once(by_hand, in_backward=True))
    assert "This is inexact: hooks" in finding("oom-recovered")["action"]
    with pytest.raises(torch.OutOfMemoryError):
        run(model=lambda: failing_once(by_hand, in_backward=True), ours={"exact": True}, out=tmp_path)
    assert "Step 1 was saved with what gradient hooks had changed" in finding("oom-fatal")["action"]


@pytest.mark.parametrize("update", [by_an_optimizer, by_hand])
def test_a_replay_from_before_any_gradient_hook_is_exact(update):
    expected, _ = roomy(model=lambda: updating_in_backward(update))
    replayed = run(model=lambda: failing_once(update, in_backward=False), ours={"exact": True})
    assert (distance(expected, replayed), finding("oom-recovered")["evidence"]["exact"]) == (0, True)


def test_a_step_that_leaves_no_gradient_to_clip_keeps_the_guard_on():
    roomy(model=lambda: updating_in_backward(by_hand), ours=True)
    assert warnings() == []


def test_watching_changes_nothing_and_explains_the_error():
    _, peak = roomy()
    simdev.reset(0.6 * peak)
    with pytest.raises(torch.OutOfMemoryError):
        run(ours={"mode": "watch"})
    assert (warnings(), "per_device_train_batch_size=" in finding("oom-fatal")["advice"]) == (["oom-fatal"], True)


def test_under_torch_compile_a_step_is_replayed_with_no_rung_that_would_recompile():
    def compiled():
        torch._dynamo.reset()
        model = Normed(2)
        model.blocks[0] = torch.compile(model.blocks[0], backend="eager")
        return model

    options = {"model": compiled, "data": pictures(64, 16)}
    right, peak = roomy(**options)
    assert distance(run(AfterStep(lambda step, _: step == 1 and simdev.fail_allocation(50)), **options), right) == 0
    simdev.reset(0.6 * peak)
    with pytest.raises(torch.OutOfMemoryError):
        run(**options)
    assert "checkpointing: it is not used under torch.compile" in finding("oom-fatal")["action"]


QUICK = {"model": lambda: Normed(1, 2), "data": pictures(64, 2), "batch": 2, "accumulate": 1, "max_steps": 90}


@pytest.fixture
def unsampled(monkeypatch):
    """However slow the machine is, steps 66 and on are not sampled unless a part asks for it."""
    monkeypatch.setattr(engine_steps, "_LONGEST_GAP", 1e9)


def test_a_step_that_is_not_sampled_is_replayed(unsampled):
    right, _ = roomy(**QUICK)
    assert distance(run(AfterStep(lambda step, _: step == 80 and simdev.fail_allocation(30)), **QUICK), right) == 0
    assert (finding("oom-recovered")["step"], report()["samples"], report()["device_memory"]["ooms"]) == (81, 180, 1)


def test_a_fatal_error_in_a_step_that_is_not_sampled_leaves_an_exact_checkpoint(unsampled, tmp_path):
    def starve(model, x):
        if model.calls > 80:
            torch.rand(1, device=DEVICE)
            hold(1 << 40)
        return x

    right, _ = roomy(**QUICK)
    with pytest.raises(torch.OutOfMemoryError):
        run(out=tmp_path, ours=only(), **QUICK | {"model": lambda: Normed(1, 2, starve)})
    assert "checkpoint-80" in finding("oom-fatal")["action"]
    assert distance(run(out=tmp_path, resume=True, **QUICK), right) == 0


@pytest.mark.parametrize("fused", [True, False])
def test_the_state_of_a_group_that_is_added_in_mid_run_may_not_fit(fused):
    def unfrozen_at_step_2(ours):
        model = heavy()
        optimizer = torch.optim.AdamW(model.lm_head.parameters(), fused=fused)
        model.model.requires_grad_(False)

        def unfreeze(step, control):
            if step == 2:
                optimizer.add_param_group({"params": model.model.requires_grad_(True).parameters()})

        init = {"optimizers": (optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer))}
        return run(AfterStep(unfreeze), model=lambda: model, data=text(8, 8), batch=1, init=init, ours=ours)

    right = unfrozen_at_step_2(False)
    simdev.reset(0.8 * torch.accelerator.max_memory_allocated())
    assert (distance(unfrozen_at_step_2(True), right), remedies()) == (0, ["offload-optimizer"])


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_buffer_that_found_no_room_for_a_copy_counts_as_lost_unless_it_is_a_constant(is_saved):
    model = torch.nn.Module()
    model.register_buffer("table", torch.ones(8 << 20, device=DEVICE), persistent=is_saved)
    backup = BufferBackup(model)
    simdev.resize(0)
    backup.capture(1)
    assert backup.restore() != is_saved
