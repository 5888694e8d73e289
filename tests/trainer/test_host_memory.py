"""The host's memory and garbage collector."""

import ctypes
import gc
import resource
import signal
import time
import weakref

import psutil
import pytest
import torch

from observatory import GcCallback
from observatory.probes.host import HostProbe
from observatory.trainer.memory import gc_pacing
from observatory.trainer.session import Session
from tests.support.processes import apart
from tests.support.toys import (
    MIB,
    AfterStep,
    Normed,
    Toy,
    distance,
    finding,
    findings,
    llama,
    pictures,
    recorded,
    report,
    rows,
    text,
    trained,
    trainer,
    warnings,
)

M_MMAP_THRESHOLD = -3
ROOMY_JOB = {"batch": 16, "max_steps": 2}


def under_a_data_limit():
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)  # or what fits would depend on holes in the heap
    built = trainer(llama(6, dropout=0.1), text(32, 256), **ROOMY_JOB)
    limit = psutil.Process().memory_info().data + 330 * MIB
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
    built.train()
    resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)
    return distance(built, trained(llama(6, dropout=0.1), text(32, 256), ours=False, **ROOMY_JOB))


@pytest.mark.newest_only
def test_the_cpu_allocators_failure_under_a_real_limit_is_recovered():
    assert apart(under_a_data_limit) == 0
    assert finding("oom-recovered")["evidence"]["remedies"] == ["checkpointing"]
    assert report()["host_memory"]["source"] == "rlimit"


def test_a_memory_error_is_recovered():
    def spoil(model, x, loss):
        if len(model.seen) == 6 and not failed:
            failed.append(True)
            bytearray(1 << 60)
        return loss

    failed = []
    stock = trained(Toy(dropout=0.5), rows(16), accumulate=2, ours=False)
    assert distance(trained(Toy(spoil, dropout=0.5), rows(16), accumulate=2), stock) == 0
    assert (finding("oom-recovered")["step"], report()["samples"]) == (2, 16)
    assert report()["seconds"]["recovery"] > 0


def leak_towards_a_limit(out):
    held = []
    trained(Toy(), rows(4))
    limit = HostProbe().private_bytes() + 400 * MIB
    leak = AfterStep(lambda *_: held.append(torch.ones(MIB)))
    trained(Toy(), rows(8), leak, max_steps=98, out=out, save_total_limit=1, ours={"host_memory_limit": limit})


@pytest.mark.newest_only
def test_a_checkpoint_before_the_limit_leaves_those_of_an_earlier_run(tmp_path):
    earlier = [tmp_path / f"checkpoint-{step}" for step in range(1, 99)]
    for folder in earlier:
        folder.mkdir()
    apart(leak_towards_a_limit, tmp_path)
    assert not any(any(folder.iterdir()) for folder in earlier)
    [saved] = tmp_path.glob("_emergency-1/*/trainer_state.json")
    assert str(saved.parent) in findings("memory-pressure")[-1]["action"]


@pytest.mark.newest_only
def test_a_host_leak_is_named_and_a_checkpoint_saved_before_the_limit(tmp_path):
    apart(leak_towards_a_limit, tmp_path)
    leak = finding("memory-leak")
    assert leak["step"] < 40
    assert leak["evidence"]["bytes_per_step"] == pytest.approx(4 * MIB, rel=0.1)
    assert leak["evidence"]["out_of_memory_step"] == pytest.approx(100, abs=10)
    [checkpoint] = tmp_path.glob("checkpoint-*")
    assert 80 < int(checkpoint.name.split("-")[1]) <= 98


def host_garbage():
    def validate(step, _):
        if step == 2:
            cycle = [torch.ones(50 * MIB)]
            cycle.append(cycle)
            gc.collect()

    trained(Toy(), rows(4))
    trained(Toy(), rows(8), AfterStep(validate), ours={"host_memory_limit": HostProbe().private_bytes() + 210 * MIB})


def leak_in_quick_steps():
    def leak(step, control):
        spike[:] = [b"x" * (300 * MIB)] if step == 1 else []
        if step > 100:
            kept.append(b"x" * MIB)

    kept, spike = [], []
    trained(Toy(), rows(600), AfterStep(leak))


@pytest.mark.newest_only
def test_a_leak_is_seen_where_steps_are_too_quick_to_look_at_each():
    apart(leak_in_quick_steps)
    assert finding("memory-leak")["evidence"]["bytes_per_step"] == pytest.approx(MIB, rel=0.1)


def test_garbage_on_the_host_is_reclaimed_under_pressure():
    apart(host_garbage)
    assert finding("memory-reclaimed")["evidence"]["freed_bytes"] == pytest.approx(200 * MIB, rel=0.1)
    assert " 0 B" not in finding("memory-reclaimed")["message"]


def activations_near_a_limit():
    plan = {"batch": 16, "max_steps": 3}
    trained(llama(1), text(4, 8))
    limit = HostProbe().private_bytes() + 250 * MIB
    built = trained(llama(6, dropout=0.1), text(32, 256), ours={"host_memory_limit": limit}, **plan)
    return distance(built, trained(llama(6, dropout=0.1), text(32, 256), ours=False, **plan))


@pytest.mark.newest_only
def test_near_a_limit_that_kills_the_ladder_is_climbed_without_an_error():
    assert apart(activations_near_a_limit) == 0
    assert "activation checkpointing" in finding("memory-pressure")["action"]


def in_place_near_a_limit():
    def run(ours):
        model = Normed(6, 32)
        for block in model.blocks:
            block.insert(0, torch.nn.ReLU(inplace=True))
        return trained(model, pictures(48, 64), batch=16, ours=ours)

    trained(Normed(1), pictures(4))
    return distance(run({"host_memory_limit": HostProbe().private_bytes() + 250 * MIB}), run(False))


@pytest.mark.newest_only
def test_a_rung_taken_beforehand_that_does_not_suit_the_model_is_dropped():
    assert apart(in_place_near_a_limit) == 0
    assert "activation checkpointing" in finding("memory-pressure")["action"]
    assert "oom-recovered" not in report()["verdict"]


def makes_garbage(model, x, loss):
    model.kept = [[[] for _ in range(10)] for _ in range(10_000)]
    return loss


def gc_heavy_run(mode, fails):
    def note(step, _):
        states.append((gc.get_threshold(), gc.get_freeze_count() > 1000))
        if step == 29 and fails:
            raise KeyError

    gc.unfreeze()
    states, before = [], (gc.get_threshold(), False)
    try:
        trained(Toy(makes_garbage), rows(60), AfterStep(note), GcCallback(mode=mode), ours=False)
    except KeyError:
        assert fails
    note(0, None)
    return states[-2] != before, states[-1] == before


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.newest_only
def test_costly_collections_move_to_step_boundaries_and_the_settings_come_back(fails):
    assert apart(gc_heavy_run, "fix", fails) == (True, True)
    moved = finding("gc-scheduled")
    assert moved["evidence"]["share"] > 0.01
    assert [cycles[:3] for cycles in recorded("step")[25]["gc"]] == [[1, "other", 1]]


@pytest.mark.newest_only
def test_watching_names_costly_collections_and_leaves_them():
    assert apart(gc_heavy_run, "watch", False) == (False, True)
    assert len(findings("gc-scheduled")) == 1


def interrupted_while_taking_over():
    def press_ctrl_c(phase, info):
        if gc.get_threshold() != before:
            gc.callbacks.remove(press_ctrl_c)
            signal.setitimer(signal.ITIMER_REAL, 0.005)  # within this collection, which takes far longer

    gc.unfreeze()
    before = gc.get_threshold()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.callbacks.append(press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        trained(Toy(makes_garbage), rows(60))
    return gc.get_threshold() == before, gc.get_freeze_count() < 1000


@pytest.mark.newest_only
def test_the_settings_come_back_after_a_ctrl_c_in_the_first_scheduled_collection():
    assert apart(interrupted_while_taking_over) == (True, True)


def manage_gc_under_a_schedule():
    def act(step, _):
        if step < 20:
            makes_garbage(model, None, None)
        if step == 20:
            assert gc.get_freeze_count() > 1000
            teachers.clear()
            gc.set_threshold(5000, 20, 20)
        if step >= 20:
            freed.append(teacher() is None)
            gc.collect()

    gc.unfreeze()
    model, teachers, freed = Toy(), [Toy()], []
    teacher = weakref.ref(teachers[0])
    teacher().cycle = teacher().forward
    trained(model, rows(60), AfterStep(act), eval_strategy="steps", eval_steps=25, init={"eval_dataset": rows(2)})
    return freed[:2], gc.get_threshold()


@pytest.mark.newest_only
def test_the_users_own_collection_and_thresholds_hold_under_a_schedule():
    assert apart(manage_gc_under_a_schedule) == ([False, True], (5000, 20, 20))
    full = [sum(each[2] for each in line["gc"] if each[0] == 2) for line in recorded("step")[21:]]
    assert full == [1] * 9, "only the first of the user's collections is followed by one of ours"


def disable_and_freeze_under_a_schedule():
    def act(step, _):
        if step < 20:
            makes_garbage(model, None, None)
        if step == 20:
            assert gc.get_freeze_count() > 1000
            gc.collect()
            gc.freeze()
            gc.disable()
        counts.append(sum(generation["collections"] for generation in gc.get_stats()))

    gc.unfreeze()
    model, counts = Toy(), []
    trained(model, rows(60), AfterStep(act), GcCallback(), ours=False, accumulate=2, max_steps=25)
    return counts[-1] - counts[19], gc.get_freeze_count() > 1000


@pytest.mark.newest_only
def test_the_users_own_disabling_and_freezing_hold_under_a_schedule():
    assert apart(disable_and_freeze_under_a_schedule) == (0, True)


@pytest.mark.newest_only
def test_collections_in_callbacks_count_too():
    model = Toy()
    trained(model, rows(80), AfterStep(lambda *_: makes_garbage(model, None, None)))
    assert finding("gc-scheduled")["evidence"]["share"] > 0.01


def test_cheap_collections_are_left_alone():
    trained(Toy(), rows(100))
    assert (findings("gc-scheduled"), warnings()) == ([], [])


def sampled_under_a_schedule():
    def act(step, _):
        if step < 30:
            makes_garbage(built.model, None, None)
        sampled.append(Session.of(built).is_sampled)

    sampled, built = [], trainer(Toy(), rows(400), AfterStep(act))
    built.train()
    return sum(sampled[100:])


@pytest.mark.newest_only
def test_scheduled_collections_come_at_every_step_although_few_are_sampled():
    assert apart(sampled_under_a_schedule) < 80
    assert all(any(each[:2] == [1, "other"] for each in line["gc"]) for line in recorded("step")[100:])


def full_collections(leaves_old_garbage):
    """The heap is frozen already, so the objects that are made here are not, and a full collection is slow."""

    def act(step, _):
        if step < 30:
            makes_garbage(model, None, None)
        if leaves_old_garbage:
            model.cycle = []
            model.cycle.append(model.cycle)

    model = Toy()
    model.heap = [[] for _ in range(1_000_000)]
    trained(model, rows(1620), AfterStep(act))


@pytest.mark.parametrize("leaves_old_garbage", [False, True])
@pytest.mark.newest_only
def test_slow_full_collections_become_rarer_unless_they_find_garbage(leaves_old_garbage):
    apart(full_collections, leaves_old_garbage)
    full = [line["step"] - 1 for line in recorded("step") if any(each[0] == 2 for each in line.get("gc", ()))]
    assert (700 in full, 800 in full) == (leaves_old_garbage, True)


def pause_once():
    def slow_down(phase, _):
        if phase == "start":
            time.sleep(0.051)

    gc.callbacks.append(slow_down)
    gc.collect(0)
    gc.callbacks.remove(slow_down)


def one_pause_after_many_steps():
    def act(step, _):
        if step == 10:
            time.sleep(10)
        if step == 1100:
            pause_once()

    gc.set_threshold(100_000)
    trained(Toy(), rows(2600), AfterStep(act))


@pytest.mark.newest_only
def test_one_pause_is_weighed_against_more_than_the_last_few_steps():
    apart(one_pause_after_many_steps)
    assert max(each[3] for line in recorded("step") for each in line.get("gc", ())) > 50_000
    assert findings("gc-scheduled") == []


def one_pause_in_the_fourth_window():
    gc_pacing._WINDOW_STEPS, gc_pacing._WINDOW_SECONDS, gc_pacing._SHARE = 20, 0, 0
    gc.set_threshold(100_000)
    trained(Toy(), rows(130), AfterStep(lambda step, _: step == 62 and pause_once()))


def test_only_the_older_half_of_the_steps_is_forgotten():
    apart(one_pause_in_the_fourth_window)
    assert "the last 22 steps" in finding("gc-scheduled")["message"]
