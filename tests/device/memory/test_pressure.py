"""Acting before the limit, and between runs."""

import gc
import random

import pytest
import torch
from transformers import default_data_collator

from observatory import GcCallback, ObservatoryCallback
from tests.device.memory.test_recovery import DEVICE, PLAN, hold, roomy, run
from tests.support import simdev
from tests.support.toys import (
    MIB,
    AfterStep,
    Toy,
    distance,
    finding,
    findings,
    llama,
    report,
    rows,
    text,
    trained,
    warnings,
)


def leave_garbage(total):
    def validate(step, _):
        if step == 1:
            cycle = hold(total)
            cycle.append(cycle)
            gc.collect()  # which moves it to the oldest generation

    return AfterStep(validate)


def full_collections():
    return sum(entry["cycles"] for entry in report()["gc"] if (entry["generation"], entry["phase"]) == (2, "recovery"))


def test_garbage_that_gc_has_not_reached_is_reclaimed():
    right, peak = roomy()
    simdev.reset(1.3 * peak)
    assert distance(run(leave_garbage(peak)), right) == 0
    evidence = finding("memory-reclaimed")["evidence"]
    assert evidence["freed_bytes"] == pytest.approx(peak, rel=0.02)
    assert evidence["cache_bytes"] >= evidence["freed_bytes"]
    assert (report()["device_memory"]["ooms"], warnings()) == (0, [])


def test_the_last_steps_transient_peak_counts_also_behind_an_older_peak():
    _, peak = roomy()
    simdev.reset(1.3 * peak)
    hold(1.25 * peak)
    run(leave_garbage(0.4 * peak))
    assert (len(findings("memory-reclaimed")), report()["device_memory"]["ooms"]) == (1, 0)


def test_watching_names_the_pressure_and_collects_nothing():
    _, peak = roomy()
    simdev.reset(1.6 * peak)
    run(leave_garbage(0.5 * peak), ours={"mode": "watch"})
    assert (warnings(), full_collections()) == (["memory-pressure"], 0)


def test_reserved_bytes_are_not_pressure():
    _, peak = roomy()
    simdev.reset(4 * peak)
    run(AfterStep(lambda *_: hold(3.5 * peak)))
    assert (report()["findings"], full_collections()) == ([], 0)


@pytest.mark.newest_only
def test_a_full_device_whose_use_is_steady_is_named_and_nothing_is_collected():
    simdev.reset(100 * MIB)
    held = hold(93 * MIB)
    trained(llama(1, 16), text(8, 8), max_steps=30)
    assert (full_collections(), len(held)) == (0, 20)
    assert [found["code"] for found in report()["findings"] if "memory" in found["code"]] == ["memory-pressure"]
    assert " 0 B" not in finding("memory-pressure")["message"]


@pytest.mark.newest_only
def test_reclaiming_backs_off_when_it_frees_nothing():
    simdev.reset(100 * MIB)
    held = hold(91 * MIB)
    grow = AfterStep(lambda step, _: step <= 12 and held.extend(hold(MIB / 8)))
    trained(llama(1, 16), text(8, 8), grow, max_steps=30)
    assert 1 <= full_collections() <= 3


def test_a_small_earlier_model_is_no_reason_to_collect():
    def collections():
        before = gc.get_stats()[2]["collections"]
        ObservatoryCallback()
        return gc.get_stats()[2]["collections"] - before

    earlier = trained(llama(), text(2, 8))
    assert collections() == 0
    simdev.resize(40 * earlier.model.num_parameters())
    assert collections() == 1


@pytest.mark.parametrize("per_step", [MIB // 4, MIB // 50])
@pytest.mark.newest_only
def test_a_leak_is_named_long_before_it_kills(per_step):
    simdev.reset(128 * MIB)
    held = []
    leak = AfterStep(lambda *_: held.append(torch.empty(per_step, dtype=torch.uint8, device=DEVICE)))
    trained(llama(1, 16), text(64, 8), leak, max_steps=60 if per_step > MIB // 10 else 400)
    evidence = finding("memory-leak")["evidence"]
    assert evidence["bytes_per_step"] == pytest.approx(per_step, rel=0.05)
    assert evidence["out_of_memory_step"] == pytest.approx(128 * MIB / per_step, rel=0.05)


@pytest.mark.newest_only
def test_warm_up_and_batches_of_varying_length_are_no_leak():
    draw, cache = random.Random(0), []

    def ragged(features):
        length = draw.randint(8, 128)
        return {name: value[:, -length:] for name, value in default_data_collator(features).items()}

    warm_up = AfterStep(lambda step, _: cache.append(torch.empty(8 * MIB // step**2, dtype=torch.uint8, device=DEVICE)))
    trained(llama(1, 16), text(64, 128), warm_up, max_steps=150, init={"data_collator": ragged})
    assert findings("memory-leak") == []


@pytest.mark.parametrize(("grows_for", "severities"), [(40, ["info"]), (80, ["info", "warning"])])
def test_growth_is_a_leak_only_if_it_outlasts_the_first_epoch(grows_for, severities):
    simdev.reset(128 * MIB)
    cache = []
    fill = AfterStep(lambda step, _: step <= grows_for and cache.append(torch.empty(MIB // 16, device=DEVICE)))
    trained(Toy(), rows(80), fill, num_train_epochs=2)
    assert [found["severity"] for found in findings("memory-leak")] == severities


def test_growth_that_the_first_epoch_will_not_survive_is_a_warning_at_once():
    simdev.reset(16 * MIB)
    cache = []

    def fill(step, control):
        cache.append(torch.empty(MIB // 16, device=DEVICE))
        control.should_training_stop = step == 30

    trained(Toy(), rows(200), AfterStep(fill), num_train_epochs=2)
    assert warnings() == ["memory-leak"]


@pytest.mark.newest_only
def test_cycles_made_within_a_step_do_not_pile_up_once_objects_are_frozen():
    def search(model, x, loss):
        for _ in range(20):
            tree = [torch.empty(MIB // 4, device=DEVICE)]
            tree.append(tree)
            del tree
            model.kept = [*getattr(model, "kept", ())[-19:], [[] for _ in range(5000)]]
        return loss

    def peak(*callbacks):
        simdev.reset()
        trained(Toy(search), rows(60), *callbacks, ours=False)
        return torch.accelerator.max_memory_allocated()

    gc.unfreeze()
    try:
        assert peak(GcCallback()) <= peak() + MIB
    finally:
        gc.collect()
        gc.freeze()
    assert finding("gc-scheduled")["corrected"]


def test_fifty_trainers_in_a_row_end_with_the_memory_of_the_second():
    held = []
    gc.disable()
    try:
        for _ in range(50):
            trained(llama(1, 16), text(4, 8), accumulate=2)
            held.append((torch.accelerator.memory_allocated(), len(gc.callbacks)))
    finally:
        gc.enable()
    assert held[-1] == held[1] == (0, held[0][1])


def test_the_last_rounds_garbage_is_gone_before_the_next_model_moves():
    def round_of_search(ours):
        built = trained(llama(4, 128), text(2, 8), ours=ours, optim="sgd", max_grad_norm=0)
        built.model.zero_grad()
        built.cycle = [built, hold(size)]

    size = sum(weight.nbytes for weight in llama(4, 128).parameters())
    gc.disable()
    try:
        simdev.reset(2.6 * size)
        for _ in range(3):
            round_of_search(True)
        with pytest.raises(torch.OutOfMemoryError):
            round_of_search(False)
    finally:
        gc.enable()


def test_what_an_earlier_round_still_holds_is_named_with_its_holder():
    simdev.reset(64 * MIB)
    results = {"rounds": []}
    for _ in range(3):
        results["rounds"].append(trained(llama(2, 128), text(2, 8), **PLAN | {"max_steps": 1}))
    found = finding("memory-retained")
    assert "results['rounds'][0].optimizer.optimizer, a variable of test_what" in found["message"]
    assert found["evidence"]["held_bytes"] == pytest.approx(
        6 * 4 * results["rounds"][0].model.num_parameters(), rel=0.01
    )
    assert found["severity"] == "warning"


@pytest.mark.newest_only
def test_layers_that_are_unfrozen_one_by_one_are_no_leak():
    model = llama(8, 128)
    optimizer = torch.optim.AdamW(model.parameters())
    layers = model.model.layers.requires_grad_(False)
    unfreeze = AfterStep(lambda step, _: step % 4 == 0 and step <= 32 and layers[-step // 4].requires_grad_(True))
    trained(model, text(36, 8), unfreeze, batch=1, init={"optimizers": (optimizer, None)})
    assert (len(optimizer.state), findings("memory-leak")) == (len(list(model.parameters())), [])
