"""The host's memory and garbage collector."""

import contextlib
import ctypes
import gc
import resource
import signal
import weakref

import psutil
import pytest
import torch
import transformers

from observatory import GcCallback
from observatory.probes.cgroup import CgroupProbe
from observatory.probes.host import HostProbe
from tests.support.processes import apart
from tests.support.scripts import installed, torch_loop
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
    report,
    rows,
    text,
    trained,
    trainer,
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


@pytest.mark.parametrize("balanced", [True, False])
def test_a_mixture_of_experts_is_split_unless_it_has_a_balancing_loss(balanced):
    def too_large(module, args, kwargs):
        bytearray(1 << 60 if len(kwargs["input_ids"]) > 4 else 0)

    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, output_router_logits=balanced))
    model.register_forward_pre_hook(too_large, with_kwargs=True)
    with pytest.raises(MemoryError) if balanced else contextlib.nullcontext():
        trained(model, text(8, 16), batch=8, bf16=balanced, ours={"disable": "checkpointing,sliced-loss,fused-loss"})
    assert balanced or finding("oom-recovered")["evidence"]["remedies"] == ["split"]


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


def steady_in_a_cgroup():
    trained(llama(1), text(4, 8))
    limit = HostProbe().private_bytes() + 1000 * MIB
    CgroupProbe.read = lambda probe: iter([(HostProbe().private_bytes(), limit)])
    trained(llama(6, dropout=0.1), text(32, 256), ours={"pressure_threshold": 0.3}, batch=16, max_steps=3)


@pytest.mark.newest_only
def test_a_step_that_fits_its_cgroup_takes_no_rung():
    apart(steady_in_a_cgroup)
    assert (report()["host_memory"]["source"], findings("remedy-cost")) == ("cgroup", [])
    assert "Went on with" not in finding("memory-pressure")["action"]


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


def is_frozen():
    return gc.get_freeze_count() > 1000


def gc_heavy(act=lambda step: None, steps=40, **settings):
    """Returns for each step whether objects were frozen after it."""

    def after(step, _):
        act(step)
        frozen.append(is_frozen())

    gc.unfreeze()
    frozen = []
    trained(Toy(makes_garbage), rows(2 * steps), AfterStep(after), GcCallback(**settings), ours=False)
    return frozen


def gc_heavy_run(mode, fails):
    def note(step):
        states.append((gc.get_threshold(), is_frozen()))
        if step == 39 and fails:
            raise KeyError

    states, thresholds, collect = [], gc.get_threshold(), gc.collect
    with pytest.raises(KeyError) if fails else contextlib.nullcontext():
        gc_heavy(note, mode=mode)
    assert ({state[0] for state in states}, gc.collect) == ({thresholds}, collect)
    return states[-1][1], is_frozen()


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.newest_only
def test_what_costly_collections_keep_walking_is_frozen_until_the_run_ends(fails):
    assert apart(gc_heavy_run, "fix", fails) == (True, False)
    assert finding("gc-scheduled")["evidence"]["share"] > 0.01


@pytest.mark.newest_only
def test_watching_names_costly_collections_and_leaves_them():
    assert apart(gc_heavy_run, "watch", False) == (False, False)
    assert len(findings("gc-scheduled")) == 1


def interrupted_while_freezing():
    def freeze_and_press_ctrl_c(freeze=gc.freeze):
        freeze()
        signal.raise_signal(signal.SIGINT)

    collect, gc.freeze = gc.collect, freeze_and_press_ctrl_c
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        gc_heavy()
    return gc.collect is collect, is_frozen()


@pytest.mark.newest_only
def test_a_ctrl_c_just_after_the_freeze_leaves_nothing_frozen():
    assert apart(interrupted_while_freezing) == (True, False)


def drop_a_frozen_teacher():
    def act(step):
        if step == 35:
            assert is_frozen()
            teachers.clear()
            gc.collect()
            freed.append(teacher() is None)

    teachers, freed = [Toy()], []
    teacher = weakref.ref(teachers[0])
    teacher().cycle = teacher().forward
    gc_heavy(act)
    return freed


@pytest.mark.newest_only
def test_the_users_own_collection_frees_what_was_frozen_at_once():
    assert apart(drop_a_frozen_teacher) == [True]


def grow_while_frozen():
    def act(step):
        if is_frozen() and not held:
            held.extend((step, torch.ones(16 * MIB)))

    held = []
    frozen = gc_heavy(act, host_memory_limit="4 GiB")
    return frozen[held[0] - 1 : held[0] + 1]


@pytest.mark.newest_only
def test_all_is_thawed_when_memory_grows():
    assert apart(grow_while_frozen) == [True, False]


def freeze_too():
    def act(step):
        if step == 35:
            assert is_frozen()
            gc.freeze()

    gc_heavy(act)
    return is_frozen()


@pytest.mark.newest_only
def test_the_users_own_freeze_stays():
    assert apart(freeze_too)


def collect_in_each_step():
    gc.unfreeze()
    trained(Toy(), rows(40), AfterStep(lambda step, _: step <= 5 and gc.collect()))


def one_automatic_collection():
    def act(step, _):
        before = gc.get_stats()[2]["collections"]
        while step == 2 and gc.get_stats()[2]["collections"] == before:
            heap.append([[] for _ in range(1000)])

    gc.unfreeze()
    heap = []
    trained(Toy(), rows(40), AfterStep(act))


@pytest.mark.parametrize("run", [collect_in_each_step, one_automatic_collection])
@pytest.mark.newest_only
def test_collections_that_freezing_would_not_save_are_left_alone(run):
    apart(run)
    assert findings("gc-scheduled") == []


def gc_heavy_loop():
    gc.unfreeze()
    frozen = []
    with installed():
        torch_loop(Toy(makes_garbage), rows(120), after_step=lambda _: frozen.append(is_frozen()))
    return frozen[-1], is_frozen()


@pytest.mark.newest_only
def test_a_loop_with_no_planned_end_gets_the_schedule_too():
    assert apart(gc_heavy_loop) == (True, False)
