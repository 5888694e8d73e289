"""The ranks of a resume go on together, although their data and their files may differ."""

import os
import shutil

import datasets
import pytest
import torch.distributed as dist
from transformers import Trainer

from observatory import CheckpointError
from tests.integrations.transformers.test_resume import NoisyRows, StatefulStream
from tests.support.processes import DDP, on_ranks
from tests.support.toys import (
    Stream,
    Toy,
    distance,
    finding,
    report,
    rows,
    stop_at,
    times_seen,
    trained,
    warnings,
)

EACH_READS = {"accelerator_config": {"dispatch_batches": False}} | DDP


def in_shards(count, shards):
    table = {"x": [[float(i)] for i in range(count)], "labels": [[float(i % 3)] for i in range(count)]}
    return datasets.Dataset.from_dict(table).to_iterable_dataset(num_shards=shards).with_format("torch")


def resume_uneven_shards(out):
    whole = trained(Toy(), in_shards(24, 3), out=out, save_steps=1, max_steps=7, **EACH_READS)
    dist.barrier()
    plan = {"max_steps": 7} | EACH_READS
    resumed = [trained(Toy(), in_shards(24, 3), resume=out / f"checkpoint-{step}", **plan) for step in (3, 5, 7)]
    return [(run.state.global_step, distance(run, whole)) for run in resumed]


@pytest.mark.newest_only
def test_ranks_that_are_in_different_passes_of_a_stream_resume_exactly(tmp_path):
    assert on_ranks(resume_uneven_shards, tmp_path) == [[(7, 0)] * 3] * 2


def resume_a_foreign_checkpoint(out, data, options):
    plan = {"max_steps": 6, "accelerator_config": options} | DDP
    whole = trained(Toy(), data(), ours=False, out=out, save_steps=4, **plan)
    dist.barrier()
    return distance(trained(Toy(), data(), resume=out / "checkpoint-4", **plan), whole)


def seven_batches():
    return rows(14)


def test_a_rank_with_fewer_batches_finds_its_own_place_in_a_foreign_checkpoint(tmp_path):
    assert on_ranks(resume_a_foreign_checkpoint, tmp_path, seven_batches, {"even_batches": False}) == [0, 0]
    assert warnings() == []


def short_and_long_shards():
    return datasets.concatenate_datasets([in_shards(3, 1), in_shards(10, 1)])


@pytest.mark.newest_only
def test_a_foreign_checkpoint_does_not_tell_the_place_in_another_ranks_shards(tmp_path):
    on_ranks(resume_a_foreign_checkpoint, tmp_path, short_and_long_shards, {"dispatch_batches": False})
    assert "only the place of rank 0" in finding("resume-misplaced")["action"]


ODD_DATA = {"table": NoisyRows, "with state": lambda: StatefulStream(13), "datasets": lambda: in_shards(13, 1)}


def resume_before_a_short_batch(out, data, dispatch, split, written_by_us):
    config = {"dispatch_batches": dispatch, "split_batches": split}
    plan = {"max_steps": 4, "batch": 4 if split else 2, "accelerator_config": config} | DDP
    whole = trained(Toy(), ODD_DATA[data](), out=out, save_steps=2, ours=written_by_us, **plan)
    dist.barrier()
    resumed = trained(Toy(), ODD_DATA[data](), resume=out / "checkpoint-2", **plan)
    return resumed.model.seen == whole.model.seen[-len(resumed.model.seen) :], distance(resumed, whole)


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("data", "dispatch", "split", "written_by_us"),
    [
        ("datasets", True, True, True),
        ("datasets", True, True, False),
        ("datasets", True, False, False),
        ("with state", True, False, True),
        ("with state", False, False, True),
        ("datasets", False, True, True),
        ("table", True, False, True),
    ],
)
def test_a_short_last_batch_is_filled_up_as_without_the_resume(tmp_path, data, dispatch, split, written_by_us):
    assert on_ranks(resume_before_a_short_batch, tmp_path, data, dispatch, split, written_by_us) == [(True, 0)] * 2


def first_part(out, data, ours=True, **options):
    return trained(Toy(dropout=0.3), data(), stop_at(3), out=out, ours=ours, max_steps=6, **DDP, **options).model.seen


def second_part(checkpoint, data, **options):
    return trained(Toy(dropout=0.3), data(), resume=checkpoint, max_steps=6, **DDP, **options).model.seen


def a_stream():
    return Stream(24)


def a_table():
    return rows(24)


def on_nodes_with_their_own_disks(out, ours, each_saves):
    options = {"save_on_each_node": each_saves, "max_steps": 6, "ours": ours} | DDP
    whole = trained(Toy(dropout=0.3), a_stream(), out=out / "shared", save_steps=3, **options)
    dist.barrier()
    others = ("rng_state_1.pth", "observatory_state_1.json"), ("rng_state_0.pth", "observatory_state.json")
    own = out / f"node-{dist.get_rank()}"
    shutil.copytree(out / "shared/checkpoint-3", own, ignore=shutil.ignore_patterns(*others[dist.get_rank()]))
    return distance(trained(Toy(dropout=0.3), a_stream(), resume=own, **options | {"ours": True}), whole)


@pytest.mark.parametrize(("written_by_us", "each_saves"), [(True, True), (False, True), (True, False)])
def test_nodes_that_see_only_their_own_files_resume_exactly(tmp_path, written_by_us, each_saves):
    assert on_ranks(on_nodes_with_their_own_disks, tmp_path, written_by_us, each_saves) == [0, 0]
    assert finding("resumed")["ranks"] == [0, 1]


def after_one_node_lost(out, lost):
    plan = {"save_on_each_node": True, "max_steps": 6} | DDP
    whole = trained(Toy(dropout=0.3), a_table(), out=out / "shared", save_steps=2, **plan)
    dist.barrier()
    own = shutil.copytree(out / "shared", out / f"node-{dist.get_rank()}")
    for path in own.glob(lost[dist.get_rank()]):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    try:
        resumed = trained(Toy(dropout=0.3), a_table(), out=own, resume=True, **plan)
    except CheckpointError as error:
        return str(error)
    return len(resumed.model.seen), distance(resumed, whole)


@pytest.mark.parametrize(
    ("lost", "step"),
    [
        (("none", "checkpoint-6"), 4),
        (("none", "checkpoint-6/optimizer.pt"), 4),
        (("*-4/optimizer.pt", "checkpoint-6"), 2),
    ],
)
def test_all_nodes_resume_from_the_newest_checkpoint_that_each_has_whole(tmp_path, lost, step):
    assert on_ranks(after_one_node_lost, tmp_path, lost) == [(2 * (6 - step), 0)] * 2
    assert f"Resumed from checkpoint-{step}" in finding("checkpoint-incomplete")["action"]


def test_no_node_begins_if_one_has_no_whole_checkpoint(tmp_path):
    first, second = on_ranks(after_one_node_lost, tmp_path, ("none", "*/optimizer.pt"))
    assert ("another rank" in first, "optimizer.pt is missing" in second) == (True, True)


@pytest.mark.parametrize(("data", "written_by_us"), [(a_stream, False), (a_stream, True), (a_table, True)])
def test_the_files_that_a_killed_rank_did_not_save_are_named_and_no_row_is_lost(tmp_path, data, written_by_us):
    before = on_ranks(first_part, tmp_path, data, written_by_us)
    for file in (tmp_path / "checkpoint-3").glob("*_state_1.*"):
        file.unlink()
    assert times_seen(*before, *on_ranks(second_part, tmp_path / "checkpoint-3", data)) == {1: 24}
    assert "no random state of rank 1" in finding("resume-misplaced")["action"]


def with_a_loader_of_its_own_on_one_rank(out, batch):
    class Unknown(Trainer):
        def get_train_dataloader(self):
            loader = super().get_train_dataloader()
            if dist.get_rank() == 1:
                loader.base_dataloader.__class__ = type("Own", (type(loader.base_dataloader),), {})
            return loader

    try:
        plan = {"resume": out / "checkpoint-3", "kind": Unknown, "max_steps": 6, "batch": batch} | DDP
        return trained(Toy(dropout=0.3), a_table(), **plan).state.global_step
    except (CheckpointError, RuntimeError) as error:
        return type(error).__name__


@pytest.mark.parametrize(("batch", "ends"), [(2, [6, 6]), (1, ["CheckpointError", "RuntimeError"])])
def test_a_rank_that_cannot_tell_its_place_stops_the_job_only_if_the_others_have_moved(tmp_path, batch, ends):
    on_ranks(first_part, tmp_path, a_table)
    assert on_ranks(with_a_loader_of_its_own_on_one_rank, tmp_path, batch) == ends
    assert finding("correction-unavailable")["ranks"] == [1]


def in_four_shards():
    return in_shards(48, 4)


def first_part_in_shards(out):
    return first_part(out, in_four_shards, accelerator_config={"dispatch_batches": False})


@pytest.mark.newest_only
def test_a_sharded_stream_on_other_ranks_is_not_taken_for_other_data(tmp_path):
    on_ranks(first_part_in_shards, tmp_path)
    on_ranks(second_part_in_shards, tmp_path / "checkpoint-3", world=4)
    action = finding("resume-misplaced")["action"]
    assert ("the number of ranks" in action, "the data was" in action, warnings()) == (
        True,
        False,
        ["resume-misplaced"],
    )


def second_part_in_shards(checkpoint):
    return second_part(checkpoint, in_four_shards, accelerator_config={"dispatch_batches": False})


def an_attempt(out, restarts, stop):
    """torchrun's store outlives its workers, and each node counts only the restarts that it has caused."""
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(restarts[dist.get_rank()])
    lasting = dist.FileStore(str(out / "store"), 1000)
    dist.distributed_c10d._world.pg_map[dist.group.WORLD] = dist.get_backend(), lasting
    return len(trained(Toy(), a_table(), stop_at(stop), out=out, resume=stop > 2, max_steps=6, **DDP).model.seen)


@pytest.mark.parametrize("restarts", [(0, 1), (0, 0)])
def test_what_the_ranks_agreed_before_a_restart_does_not_count_after_it(tmp_path, restarts):
    attempts = [on_ranks(an_attempt, tmp_path, *each) for each in (((0, 0), 2), ((0, 0), 4), (restarts, 6))]
    assert (attempts, report()["ranks"], warnings()) == ([[4, 4]] * 3, [0, 1], [])


def with_the_callback_on_one_rank(out):
    plan = {"out": out, "resume": True, "max_steps": 6, "ours": dist.get_rank() == 0} | DDP
    return len(trained(Toy(), a_table(), **plan).model.seen)


@pytest.mark.newest_only
def test_no_rank_waits_for_one_without_the_callback(tmp_path):
    on_ranks(first_part, tmp_path, a_table)
    assert (on_ranks(with_the_callback_on_one_rank, tmp_path), warnings()) == ([6, 6], [])


def beside_a_dead_rank(out):
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="by peer"):
            trained(Toy(), a_table(), out=out, resume=True, max_steps=6, **DDP)
    return True


def test_no_rank_waits_for_one_that_has_died_before_the_resume(tmp_path):
    """A rank that waited for a minute would be killed as hung."""
    on_ranks(first_part, tmp_path, a_table)
    assert on_ranks(beside_a_dead_rank, tmp_path) == [True, True]
