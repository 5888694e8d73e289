"""Measuring and guarding on real streams, with the real driver."""

import gc
import time

import pytest
import torch

import observatory
from observatory import NonFiniteError
from observatory.probes import async_scalar
from tests.gpu.sizes import DEVICE, LENGTH, captured, gpu, roomy, run, size, train
from tests.support import processes
from tests.support.toys import (
    AfterStep,
    Normed,
    Toy,
    distance,
    finding,
    llama,
    logged,
    pictures,
    recorded,
    report,
    rows,
    stop_at,
    text,
    warnings,
    weights,
)
from tests.support.waits import LAST, Waits

pytestmark = pytest.mark.gpu
NAN = float("nan")
MASKED = [row | {"attention_mask": torch.tensor([1] * 5 + [0] * 11)} for row in text(64, 16)]
SMALL = {"model": lambda: llama(dropout=0.1), "data": MASKED, "batch": 2}
AHEAD = {"logging_nan_inf_filter": False, "dataloader_pin_memory": True, "accelerator_config": {"non_blocking": True}}


def with_sdpa():
    model = llama(2, size(256, 16), 0.1)
    model.config._attn_implementation = "sdpa"
    return model


class Busy(torch.nn.Module):
    """Its forward pass keeps the device busy, and the host not at all."""

    def __init__(self, seconds):
        super().__init__()
        self.layer, self.cycles = torch.nn.Linear(1, 1), int(seconds * 1.5e9)

    def forward(self, x, labels=None):
        torch.cuda._sleep(self.cycles)
        return {"loss": (self.layer(x) - labels).square().mean()}


@pytest.mark.parametrize(
    "options",
    [{}, {"bf16": True}, {"fp16": True}, {"model": with_sdpa, "bf16": True}, {"optim": "adamw_torch"}],
    ids=["fp32", "bf16", "fp16", "sdpa", "foreach"],
)
def test_a_healthy_run_is_untouched_and_measured(options):
    assert distance(roomy(**options)[0], run(**options)) == 0
    summary = report()
    assert (summary["steps"], summary["tokens"], warnings()) == (4, 128 * LENGTH, [])
    assert sum(summary["seconds"].values()) == pytest.approx(summary["wall_seconds"], rel=0.05)
    assert summary["device_memory"]["peak"] == gpu.max_memory_allocated()


def test_numbers_that_are_not_waited_for_are_the_logged_ones():
    slots = len(async_scalar._free_slots())
    built = train(logging_steps=1, **SMALL)
    gc.collect()
    assert len(async_scalar._free_slots()) >= slots > 0
    for key, name in (("loss", "loss"), ("norm", "grad_norm")):
        assert [step[key] for step in recorded("step")] == pytest.approx(logged(built, name), abs=1e-3)
    assert (report()["tokens"], report()["padding"]) == (16 * 5, 16 * 11)


@pytest.mark.parametrize(
    ("options", "reads_a_step"),
    [
        ({}, 0),
        ({"max_grad_norm": 0}, 0),
        ({"fp16": True}, 0),
        ({"model": Normed, "data": pictures(64)}, 0),
        ({"optim": "adamw_torch"}, 1),
    ],
    ids=["fused", "clipping off", "fp16", "buffers", "foreach"],
)
def test_only_an_optimizer_without_found_inf_costs_a_wait(options, reads_a_step):
    def waits(ours):
        with Waits() as counted:
            train(AfterStep(lambda step, _: counted.after_step(step)), ours=ours, max_steps=LAST, **SMALL | options)
        return counted.a_step()

    assert waits(True) - waits(False) == reads_a_step


@pytest.mark.cuda_only
def test_the_host_runs_ahead_and_time_is_booked_to_where_the_device_spent_it():
    """torch's debug mode does not see every wait, such as that of a new pinned block. Being ahead shows them all."""
    ended = []
    note = AfterStep(
        lambda *_: ended.append((event := torch.cuda.Event(), event.record(), ended and ended[-1][0].query()))
    )
    torch.use_deterministic_algorithms(False)
    train(note, model=lambda: Busy(0.1), data=rows(64), batch=2, accumulate=1, max_steps=12, **AHEAD)
    assert [had_passed for _, _, had_passed in ended[4:]] == [False] * 8
    steps = recorded("step")[4:]
    assert sum(step["us"][1] for step in steps) > 0.95 * sum(sum(step["us"]) for step in steps) > 0


@pytest.mark.cuda_only
def test_nvml_and_mfu():
    torch.use_deterministic_algorithms(False)
    options = {"model": lambda: llama(4, 2048), "bf16": True, "max_steps": 30, "accumulate": 1}
    train(ours={"sample_interval": "200ms", "peak_flops": "1000 TFLOPS"}, **options)
    summary = report()
    gpu = summary["gpu"]
    assert summary["device_memory"]["peak"] < gpu["memory_used_bytes"] < gpu["memory_total_bytes"]
    assert gpu["memory_total_bytes"] == pytest.approx(torch.cuda.mem_get_info()[1], rel=0.05)
    assert (10 < gpu["power_watts"] < 1500, 10 < gpu["temperature_celsius"] < 100) == (True, True)
    assert (0 < gpu["clock_ratio"] <= 1, 0 < summary["mfu"] < 1) == (True, True)
    assert gpu["energy_joules"] == pytest.approx(gpu["power_watts"] * summary["wall_seconds"], rel=0.9)
    assert max(line["reading"].get("gpu", {}).get("utilization", 0) for line in recorded("reading")) > 0.5


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adamw_torch"])
def test_a_skipped_update_leaves_weights_state_and_buffers(optim):
    def keep(step, control):
        kept[step] = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    kept, model = {}, Normed(spoil=lambda model, x: x * NAN if model.calls == 2 else x)
    built = train(AfterStep(keep), model=lambda: model, data=pictures(8), batch=2, accumulate=1, optim=optim)
    assert distance(kept[1], kept[2]) == 0 < distance(kept[2], kept[3]) < 10
    assert {int(state["step"]) for state in built.optimizer.state.values()} == {3}
    assert (finding("nonfinite-gradients")["step"], report()["skipped_steps"]) == (2, 1)


def test_a_run_that_diverges_is_stopped_with_its_weights_whole():
    model = Toy(lambda model, x, loss: loss * NAN)
    with pytest.raises(NonFiniteError):
        train(model=lambda: model, data=rows(400), batch=2, max_steps=100)
    assert (finding("training-diverged")["step"], distance(model, Toy())) == (5, 0)


@pytest.mark.parametrize("options", [{}, {"fp16": True}, {"dataloader_num_workers": 2, "dataloader_pin_memory": True}])
def test_a_resumed_run_draws_the_same_dropout_masks(tmp_path, options):
    options = SMALL | {"data": MASKED[:10], "max_steps": 7} | options
    right = run(**options)
    run(stop_at(4), out=tmp_path, **options)
    assert distance(run(out=tmp_path, resume=True, **options), right) == 0


def capturing_in_a_callback():
    def capture(step, control):
        if step == 2:
            with captured():
                time.sleep(0.9)
                total.add_(1)

    total = torch.zeros((), device=DEVICE)
    train(AfterStep(capture), **SMALL)
    return total.item()


def test_a_cuda_graph_can_be_captured_while_steps_are_still_being_read():
    """By default a capture fails if any other thread asks about an event. A failed one spoils its process."""
    assert processes.apart(capturing_in_a_callback) == 1
    assert ([step["loss"] > 0 for step in recorded("step")], warnings()) == ([True] * 4, [])


def capturing_a_plain_loop(installed):
    def step():
        model(x).sum().backward()
        optimizer.step()

    if installed:
        observatory.install()
    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 4).to(DEVICE), torch.ones(2, 4, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    with gpu.stream(gpu.Stream()):
        step()
    optimizer.zero_grad()
    with captured():
        step()
        time.sleep(0.5)
    observatory.uninstall()
    return weights(model)


def test_an_optimizer_step_can_be_captured_under_install():
    assert distance(*(processes.apart(capturing_a_plain_loop, installed) for installed in (False, True))) == 0
    assert (report()["steps"], warnings()) == (size(1, 2), [])


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_is_untouched_and_measured(mode):
    def compiled(ours):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        options = {"model": lambda: llama(1), "data": text(64, 16), "batch": 2, "accumulate": 1, "max_steps": 6}
        options["torch_compile_backend"] = size("inductor", "eager")
        built = train(ours=ours, torch_compile=True, torch_compile_mode=mode, logging_steps=1, **options)
        return built, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    (stock, stock_graphs), (ours, our_graphs) = compiled(False), compiled(True)
    assert (distance(ours, stock), our_graphs, warnings()) == (0, stock_graphs, [])
    assert [step["loss"] for step in recorded("step")] == pytest.approx(logged(stock, "loss"), abs=1e-3)


def with_a_token_out_of_range():
    data = text(8, 16)
    data[5]["input_ids"][0] = 10_000
    with pytest.raises(size(RuntimeError, IndexError), match=size("CUDA|CUBLAS", "out of range")):
        train(model=llama, data=data, batch=1, accumulate=1, max_steps=8)


def test_a_device_side_assert_reaches_the_user_and_the_record_is_whole():
    processes.apart(with_a_token_out_of_range)
    assert (report()["status"], report()["steps"] < 8, warnings()) == ("failed", True, [])
