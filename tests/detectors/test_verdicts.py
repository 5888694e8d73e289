"""Real runs, each with one planted fault, get the right first verdict. Healthy ones get none."""

import gc
import itertools
import os
import random
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import TrainerCallback

from tests.support import toys
from tests.support.processes import DDP, on_ranks
from tests.support.toys import AfterStep, SlowRows, Toy, costliest, finding, report, rows, slowly, trained, warnings


def sleeping_in(event, seconds):
    return type("Sleeps", (TrainerCallback,), {event: lambda *args, **kwargs: time.sleep(seconds)})()


def input_bound():
    trained(Toy(), SlowRows(40, 0.03))


def slow_logging():
    trained(Toy(), rows(40), sleeping_in("on_log", 0.06), logging_steps=1)


def slow_checkpointing():
    trained(Toy(), rows(40), sleeping_in("on_save", 0.3), save_steps=5)


def gc_bound():
    heap = [[] for _ in range(1_500_000)]
    trained(Toy(), rows(80), AfterStep(lambda *_: gc.collect() and len(heap)), ours={"disable": "gc-schedule"})


def slowdown():
    trained(Toy(lambda model, x, loss: time.sleep(0.1 if len(model.seen) >= 40 else 0.01) or loss), rows(80))


def padding_heavy():
    model, mask = toys.llama(1, 16), (torch.arange(32) < 4).long()
    model.register_forward_hook(lambda *_: time.sleep(0.05))
    trained(model, [row | {"attention_mask": mask} for row in toys.text(40, 32)])


@pytest.mark.parametrize("fault", [input_bound, slow_logging, slow_checkpointing, gc_bound, slowdown, padding_heavy])
def test_a_planted_fault_is_the_first_verdict(fault):
    fault()
    code = fault.__name__.replace("_", "-")
    assert (costliest(), f"to {code}" in report()["verdict"], bool(finding(code)["advice"])) == (code, True, True)
    assert 0.4 < finding(code)["evidence"]["seconds_lost"] < report()["wall_seconds"]


def test_a_slowdown_is_named_with_its_step_and_phase():
    slowdown()
    assert finding("slowdown")["step"] in (20, 21)  # a busy machine can make the step before slow too
    assert finding("slowdown")["evidence"]["grew_in"] == "forward"


def test_faults_are_ranked_by_the_time_they_cost():
    trained(Toy(), SlowRows(40, 0.02), sleeping_in("on_log", 0.08), logging_steps=1)
    assert list(report()["time_lost"]) == ["slow-logging", "input-bound"]


JOBS = {
    "toy": lambda n: (Toy(slowly(0.01)), rows(n)),
    "decoder": lambda n: (toys.llama(dropout=0.1), toys.text(n)),
    "convolutions": lambda n: (toys.Normed(), toys.pictures(n, 16)),
    "stream": lambda n: (Toy(), toys.Stream(n)),
}
WAYS = [
    {},
    {"accumulate": 2, "logging_steps": 1},
    {"save_steps": 10, "save_total_limit": 1},
    {"eval_strategy": "steps", "eval_steps": 5, "max_grad_norm": 0.0},
    {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "warmup_steps": 5, "optim": "adafactor"},
]


@pytest.mark.parametrize(("job", "way"), list(itertools.product(JOBS, range(len(WAYS)))))
def test_a_healthy_run_gets_no_warning(job, way):
    draw = random.Random(f"{job} {way}")
    batch = draw.choice([2, 4, 8])
    model, data = JOBS[job](batch * 2 * draw.randint(3, 20))
    options = {"batch": batch, "max_steps": 24, "init": {"eval_dataset": list(itertools.islice(data, 8))}}
    trained(model, data, **options | WAYS[way])
    assert (warnings(), report()["verdict"]) == ([], "Finished, healthy.")


def with_a_slow_rank(phase, options):
    delay = 0.06 * (dist.get_rank() == 1)
    model = Toy(slowly(delay * (phase == "forward")))
    model.head.weight.register_hook(lambda _: time.sleep(delay * (phase == "backward")))
    trained(model, SlowRows(80, delay / 2 * (phase == "data")), **DDP, **options)


@pytest.mark.parametrize("phase", ["data", "forward", "backward"])
def test_the_straggler_is_named_with_its_phase(phase):
    on_ranks(with_a_slow_rank, phase, {})
    evidence = finding("straggler")["evidence"]
    assert (costliest(), evidence["rank"], evidence["phase"]) == ("straggler", 1, phase)
    assert evidence["seconds_per_step"] == pytest.approx(0.06, rel=0.3)


def sharded(ours):
    from torch.distributed.fsdp import fully_shard

    model = toys.llama(1, 16)
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    data = toys.text(40, 8)
    slow = sleeping_in("on_step_end", 0.1 * dist.get_rank())
    built = toys.trainer(model, data, slow, ours=ours, optim="adamw_torch", **DDP)
    built.accelerator.prepare_model = lambda model, **_: model  # accelerate shards only on an accelerator
    built.train()
    return dist.group.WORLD._get_sequence_number_for_group(), [w.to_local() for w in model.parameters()]


def test_sharded_ranks_are_one_run_with_no_added_collective():
    (stock_collectives, right), (collectives, got) = on_ranks(sharded, False)[1], on_ranks(sharded, True)[1]
    assert (collectives, all(map(torch.equal, got, right))) == (stock_collectives, True)
    assert (report()["steps"], report()["samples"], report()["tokens"], warnings()) == (10, 40, 320, ["straggler"])


def collectives_of_a_run(ours):
    trained(toys.Normed(), toys.pictures(40), accumulate=2, ours=ours, **DDP)
    return dist.group.WORLD._get_sequence_number_for_group()


def test_ddp_gets_no_added_collective_and_one_nodes_records_give_a_report():
    assert on_ranks(collectives_of_a_run, False) == on_ranks(collectives_of_a_run, True)
    assert warnings() == []
    os.remove(Path(report()["path"], "rank-0.jsonl"))
    assert (report()["ranks"], report()["world_size"], report()["samples"], report()["steps"]) == ([1], 2, 20, 5)
