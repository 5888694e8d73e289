"""On an accelerator nothing is waited for, and times come from events."""

import gc
import os
import time

import pytest
import torch
from transformers import Trainer, TrainerCallback

from observatory import NonFiniteError
from observatory.core.oom import is_oom
from observatory.probes.allocator import AllocatorProbe
from observatory.probes.async_scalar import AsyncScalar
from observatory.probes.interval_stats import IntervalStats
from observatory.probes.nvml import NvmlProbe
from observatory.probes.timeline import Timeline
from tests.support import simdev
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
    text,
    trained,
    trainer,
    warnings,
    weights,
)

NAN = float("nan")
MASKED = [r | {"attention_mask": torch.tensor([1] * 5 + [0] * 11)} for r in text(32, 16)]


def waits_in_later_steps(ours, **options):
    counts = []
    simdev.set_events(lag_ms=50)
    note = AfterStep(lambda *_: counts.append(simdev.waits()))
    built = trained(llama(), MASKED, note, ours=ours, accumulate=2, logging_nan_inf_filter=False, **options)
    return counts[-1] - counts[1], built


@pytest.mark.parametrize(
    ("options", "reads_a_step"),
    [
        ({"optim": "adamw_torch_fused"}, 0),
        ({"optim": "adamw_torch_fused", "max_grad_norm": 0}, 0),
        ({"optim": "adamw_torch"}, 1),
    ],
)
def test_only_an_optimizer_without_found_inf_costs_a_read(options, reads_a_step):
    (stock_waits, stock), (our_waits, ours) = (waits_in_later_steps(ours, **options) for ours in (False, True))
    assert (our_waits - stock_waits, distance(ours, stock)) == (6 * reads_a_step, 0)
    assert set(warnings()) <= {"padding-heavy"}  # which is true, and notable on a busy machine
    assert (report()["steps"], report()["tokens"], report()["grad_norm"] > 0) == (8, 160, True)


def test_watching_waits_for_nothing():
    stock, ours = (waits_in_later_steps(ours, optim="adamw_torch")[0] for ours in (False, {"mode": "watch"}))
    assert ours == stock


def test_phases_last_from_one_event_to_the_next():
    simdev.set_events(stretch=3)
    trained(llama(), text(32, 16))
    assert sum(report()["seconds"].values()) == pytest.approx(3 * report()["wall_seconds"], rel=0.15)


def test_a_slow_callback_between_two_phases_is_booked_to_neither():
    class Slow(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            time.sleep(0.05)

        on_pre_optimizer_step = on_step_begin

    trained(Toy(), rows(8), Slow())
    assert all(step["us"][-1] > 99_000 for step in recorded("step"))


def test_outside_trainer_a_brief_stretch_keeps_its_event():
    """Launching a graph takes the host no time, and is all of a plain loop's forward and backward pass."""
    timeline = Timeline(torch.device("npu", 0), time.perf_counter(), times_gc=False)
    for _ in range(20):
        timeline.enter("optimizer")
        timeline.enter("other")
    lengths = timeline.cut(IntervalStats(None)).resolve().lengths
    assert [seconds > 0 for seconds in lengths] == [True] * 41


def test_an_evaluation_holds_no_pinned_slot_for_each_batch():
    def slots_held():
        return sum(type(each) is AsyncScalar for each in gc.get_objects())

    class Counting(TrainerCallback):
        def on_evaluate(self, *args, **kwargs):
            self.slots = slots_held()

    counting, before = Counting(), slots_held()
    trainer(llama(), None, counting, per_device_eval_batch_size=1).evaluate(MASKED)
    [evaluation] = recorded("evaluate")
    assert (counting.slots <= before, evaluation["tok"]) == (True, 32 * 5)


def test_a_refusal_that_any_handler_of_ours_saw_is_not_blamed_on_a_kernel():
    def refused():
        with pytest.raises(torch.OutOfMemoryError) as raised:
            torch.empty(64 << 20, dtype=torch.uint8, device="npu")
        return raised.value

    simdev.reset(32 << 20)
    probes = [AllocatorProbe(torch.device("npu", 0)) for _ in range(2)]
    error = refused()
    assert [is_oom(error), is_oom(error), *(probe.unseen_refusals() for probe in probes)] == [True, True, 0, 0]
    refused()
    assert [probe.unseen_refusals() for probe in probes] == [1, 1]


def test_tokens_are_counted_although_the_loss_has_popped_the_mask():
    class Popping(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model(attention_mask=inputs.pop("attention_mask"), **inputs).loss

        def _prepare_inputs(self, inputs):
            return inputs

    trained(llama(), MASKED[:8], kind=Popping, ours={"mode": "watch"})
    assert (report()["tokens"], report()["padding"]) == (8 * 5, 8 * 11)


def test_events_that_keep_no_time_give_way_to_the_hosts_clock():
    simdev.set_events(keeps_time=False)
    built = trained(llama(), text(8, 16), logging_steps=1)
    assert sum(report()["seconds"].values()) == pytest.approx(report()["wall_seconds"], rel=0.02)
    assert [step["loss"] for step in recorded("step")] == pytest.approx(logged(built, "loss"), abs=1e-4)


def test_a_device_that_never_answers_leaves_its_numbers_out():
    simdev.set_events(lag_ms=1e9)
    trained(llama(), MASKED[:8], ours={"disable": "skip-update"})
    assert [report()[key] for key in ("status", "steps", "samples", "loss", "tokens")] == ["finished", 4, 8, None, None]


def test_device_memory_is_read_and_its_peak_is_not_reset():
    simdev.reset(64 << 20)
    torch.empty(32 << 20, dtype=torch.uint8, device="npu")
    built = trained(llama(), text(4, 16))
    memory = report()["device_memory"]
    assert (memory["peak"], memory["capacity"], memory["ooms"]) == (32 << 20, 64 << 20, 0)
    assert torch.accelerator.max_memory_allocated() == 32 << 20
    assert memory["reserved"] >= memory["allocated"] >= 3 * 4 * built.model.num_parameters()


def test_a_fused_optimizer_is_told_on_the_device_to_skip():
    def run(optim):
        model = Normed(spoil=lambda model, x: x * NAN if model.calls == 2 else x)
        built = trained(model, pictures(8), optim=optim)
        assert (finding("nonfinite-gradients")["step"], report()["skipped_steps"], report()["samples"]) == (2, 1, 6)
        return weights(built)

    assert distance(run("adamw_torch_fused"), run("adamw_torch")) < 0.02


def test_a_fused_optimizer_is_not_stopped_by_a_nan_in_a_weight_that_it_does_not_update():
    def run(ours):
        model = Toy(lambda model, x, loss: loss + (0 * model.head.bias).sqrt().sum()).to(
            torch.accelerator.current_accelerator()
        )
        optimizer = torch.optim.AdamW([model.head.weight], fused=True)
        return trained(model, rows(8), max_grad_norm=0, init={"optimizers": (optimizer, None)}, ours=ours)

    assert distance(run(True), run(False)) == 0


@pytest.mark.parametrize(("second_loss", "right"), [(1.0, 1.75), (NAN, 1.375)])
def test_a_buffer_that_changes_its_dtype_is_neither_rounded_nor_left_out(second_loss, right):
    def averaging(model, x, loss):
        model.calls, model.mean = model.calls + 1, model.mean + (0.375 if model.calls else 1)
        return loss * second_loss if model.calls == 2 else loss

    model = Toy(averaging)
    model.calls = 0
    model.register_buffer("mean", torch.tensor(0))
    trained(model, rows(6), optim="adamw_torch_fused")
    assert model.mean.item() == right


def test_skips_that_are_read_late_still_stop_the_run():
    simdev.set_events(lag_ms=5)
    built = trainer(Toy(lambda model, x, loss: loss * NAN), rows(400), optim="adamw_torch_fused")
    with pytest.raises(NonFiniteError):
        built.train()
    assert (finding("training-diverged")["step"], distance(built, Toy())) == (5, 0)


def test_an_fp16_scalers_own_skips_are_normal():
    def run(ours):
        return trained(Toy(lambda model, x, loss: loss * 1000), rows(40), fp16=True, ours=ours, optim="adamw_torch")

    assert distance(run(False), run(True)) == 0
    assert (report()["skipped_steps"] > 5, warnings()) == (True, [])


def test_a_scaler_that_skips_for_ever_stops_the_run():
    with pytest.raises(NonFiniteError, match="35 steps in a row"):
        trained(Toy(lambda model, x, loss: loss * NAN), rows(400), fp16=True)


def test_without_a_driver_there_is_no_gpu_and_no_finding(nvml_stub):
    os.environ["NVML_STUB"] = "driver"
    trained(Toy(), rows(4))
    assert (report()["gpu"], report()["findings"]) == (None, [])


def test_nvml_is_read_by_uuid_in_base_units(nvml_stub, tmp_path):
    trained(Toy(), rows(4), ours={"prometheus_textfile": tmp_path / "m.prom", "run_name": "r"})
    assert report()["gpu"] == {
        "utilization": 0.87,
        "memory_used_bytes": 30 << 30,
        "memory_total_bytes": 80 << 30,
        "power_watts": 312.5,
        "energy_joules": 2.5,
        "temperature_celsius": 71,
        "clock_ratio": 0.9,
        "throttled": ["power"],
    }
    assert 'observatory_gpu_throttled{rank="0",reason="power",run="r"} 1.0' in (tmp_path / "m.prom").read_text()


def test_an_unsupported_field_is_absent_and_a_lost_gpu_is_survived(nvml_stub):
    probe = NvmlProbe.open("slice")
    os.environ["NVML_STUB"] = "utilization energy throttle"
    values, throttled = probe.read()
    assert (values.keys() & {"utilization", "energy_joules", "power_watts"}, throttled) == ({"power_watts"}, {})
    os.environ["NVML_STUB"] = "lost"
    assert probe.read() == ({}, {})
    assert NvmlProbe.open("another") is None
