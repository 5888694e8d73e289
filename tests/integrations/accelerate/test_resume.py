"""A resumed Accelerate loop is held against the uninterrupted one on stock, or else against the resumed one."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import Sampler

import observatory
from observatory.integrations.accelerate.resume import plugin
from observatory.report.listing import list_runs
from tests.support import resumable as scripts
from tests.support.processes import on_ranks
from tests.support.resumable import Job, Rows, RowStream, StatefulStream
from tests.support.toys import finding, findings, report, warnings

pytestmark = [pytest.mark.newest_only, pytest.mark.usefixtures("uninstalled")]
MID_EPOCH, LAST_BATCH_NEXT, EPOCH_END = 8, 11, 12  # steps, of 6 an epoch


def run(script, folder, step=0, *, ours=True, settings=None, **options):
    AcceleratorState._reset_state()
    GradientState._reset_state()
    with contextlib.ExitStack() as stack:
        if ours:
            observatory.install(summary=False, **settings or {})
            stack.callback(observatory.uninstall)
        script(job := Job(folder, **options), step)
    return job


def assert_resumes_exactly(script, folder, step, *, killed=False, settings=None, **options):
    whole = run(script, folder / "stock", ours=False, **options)
    first = run(script, folder, saves=[step], stop=step if killed else None, **options)
    assert killed or first.weights == whole.weights
    second = run(script, folder, step, settings=settings, **options)
    assert second.seen == whole.seen[-len(second.seen) :]
    assert second.weights == whole.weights


def assert_resumes_as_on_stock(script, folder, step=MID_EPOCH, *, then=None, saved_by_us=True, **options):
    run(script, folder, ours=saved_by_us, saves=[step], stop=step, **options)
    stock = run(script, folder, step, ours=False, **options | (then or {}))
    ours = run(script, folder, step, **options | (then or {}))
    assert (ours.seen, ours.weights) == (stock.seen, stock.weights)


def in_order():
    return {"shuffle": False}


def own_generator():
    return {"generator": torch.Generator().manual_seed(5)}


SEEDABLE = {"config": {"use_seedable_sampler": True}}
RESUMING = [
    *(scripts.begins_again, scripts.continues, scripts.skips_first_batches, scripts.passes_over_epochs),
    *(scripts.cycles, scripts.calls_next, scripts.seeds_each_epoch),
]


@pytest.mark.parametrize("step", [2, MID_EPOCH, LAST_BATCH_NEXT, EPOCH_END])
@pytest.mark.parametrize("script", RESUMING)
def test_each_way_to_resume_ends_on_the_weights_of_the_uninterrupted_run(script, step, tmp_path):
    assert_resumes_exactly(script, tmp_path, step)
    assert [each["evidence"]["exact"] for each in findings("resumed") + findings("resume-misplaced")] == [True]


@pytest.mark.parametrize("step", [MID_EPOCH, EPOCH_END])
@pytest.mark.parametrize("script", [scripts.begins_again, scripts.skips_first_batches, scripts.passes_over_epochs])
@pytest.mark.parametrize(
    "options",
    [SEEDABLE, {"loading": own_generator}, {"config": {"dispatch_batches": True}}, {"data": StatefulStream}],
    ids=["seedable", "generator", "dispatched", "stream"],
)
def test_each_kind_of_loader_goes_on_in_its_order(options, script, step, tmp_path):
    assert_resumes_exactly(script, tmp_path, step, **options)


@pytest.mark.parametrize(
    "options",
    [{"accumulate": 1}, {"accumulate": 3}, {"automatic": True}, {"validates": [7]}],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_step_and_to_save(options, tmp_path):
    assert_resumes_exactly(scripts.begins_again, tmp_path, 7, **options)


def test_the_attempts_read_as_one_job(tmp_path):
    run(scripts.begins_again, tmp_path, saves=[MID_EPOCH], stop=MID_EPOCH)
    run(scripts.begins_again, tmp_path, MID_EPOCH)
    job = observatory.load(folder := Path(os.environ["OBSERVATORY_DIR"]))
    assert [row["step"] for row in job.steps] == list(range(1, job.summary["global_step"] + 1))
    assert [(each["first_step"], each["kept_steps"]) for each in job.summary["attempts"]] == [(1, 8), (9, 10)]
    (row,) = list_runs(folder)
    assert "batch_size" in row["arguments"]


def test_an_update_may_span_two_epochs(tmp_path):
    assert_resumes_exactly(scripts.cycles, tmp_path, 7, syncing={"sync_with_dataloader": False})


@pytest.mark.parametrize("script", [scripts.begins_again, scripts.continues, scripts.skips_first_batches])
def test_a_run_that_is_killed_twice_in_one_epoch(script, tmp_path):
    whole = run(script, tmp_path / "stock", ours=False)
    parts = [run(script, tmp_path, step, saves=[stop], stop=stop) for step, stop in ((0, 7), (7, 9), (9, 18))]
    assert [rows for part in parts for rows in part.seen] == whole.seen
    assert parts[-1].weights == whole.weights


def test_the_finding_and_the_record_say_where_the_run_went_on(tmp_path):
    assert_resumes_exactly(scripts.begins_again, tmp_path, MID_EPOCH, killed=True)
    found = finding("resume-misplaced")
    assert found["message"] == (
        "The checkpoint of step 8 stopped after batch 4 of epoch 2. The script would go on at batch 1 of epoch 2."
    )
    assert (found["step"], found["corrected"]) == (9, True)
    assert found["evidence"] == {"checkpoint_step": 8, "epoch": 2, "row": 8, "exact": True}
    assert report()["epochs"] == pytest.approx(1 + 7 / 11)


@pytest.mark.parametrize("script", [scripts.continues, scripts.skips_first_batches])
def test_a_script_that_skips_the_right_batches_gets_no_warning(script, tmp_path):
    assert_resumes_exactly(script, tmp_path, MID_EPOCH, killed=True)
    assert finding("resumed") and not warnings()


@pytest.mark.parametrize("options", [SEEDABLE, {"loading": own_generator}], ids=["seedable", "generator"])
def test_the_scripts_own_seeding_of_the_next_epoch_is_kept(options, tmp_path):
    assert_resumes_exactly(scripts.seeds_each_epoch, tmp_path, EPOCH_END, killed=True, **options)


def test_a_loop_that_only_reads_the_data_gets_all_of_it(tmp_path):
    script = scripts.reads_the_data_first
    whole = run(script, tmp_path, saves=[MID_EPOCH])
    resumed = run(script, tmp_path, MID_EPOCH)
    assert resumed.counted == list(range(22))
    assert resumed.weights == whole.weights


@pytest.mark.parametrize("step", [2, 4])
def test_an_epoch_that_the_script_ends_with_break_is_over(step, tmp_path):
    assert_resumes_exactly(scripts.ends_epochs_early, tmp_path, step, **SEEDABLE)
    assert not warnings()


def test_a_use_of_the_batch_index_that_a_flag_turns_off_is_no_obstacle(tmp_path):
    assert_resumes_exactly(scripts.looks_up_by_index, tmp_path, MID_EPOCH, cache=False)


def test_a_stream_without_a_state_is_exact_if_the_script_skips(tmp_path):
    assert_resumes_exactly(scripts.skips_first_batches, tmp_path, MID_EPOCH, data=RowStream)


def test_a_new_seed_after_the_load_is_kept(tmp_path, monkeypatch):
    whole, load = run(scripts.begins_again, tmp_path, saves=[MID_EPOCH]), Job.load
    monkeypatch.setattr(Job, "load", lambda job, step: (load(job, step), torch.manual_seed(77))[0])
    resumed = run(scripts.begins_again, tmp_path, MID_EPOCH)
    assert resumed.seen[:7] == whole.seen[15:22]
    assert torch.initial_seed() == 77 and not finding("resume-misplaced")["evidence"]["exact"]


@pytest.mark.parametrize("step", [2, MID_EPOCH, EPOCH_END])
def test_persistent_workers_keep_the_order(step, tmp_path):
    options = {"loading": lambda: {"num_workers": 1, "persistent_workers": True}, "data": lambda: Rows(noisy=False)}
    assert_resumes_exactly(scripts.reads_the_data_first, tmp_path, step, **options)


def test_workers_draw_the_same_numbers_only_with_exact(tmp_path):
    options = {"loading": lambda: {"num_workers": 1}, "epochs": 2}
    assert_resumes_exactly(scripts.begins_again, tmp_path, MID_EPOCH, settings={"exact": True}, **options)
    run(scripts.begins_again, tmp_path, MID_EPOCH, **options)
    assert "exact=True draws the same ones" in finding("resume-misplaced")["action"]


# What is left as it is.


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (scripts.goes_to_the_next_epoch, "goes on with a later epoch"),
        (scripts.looks_up_by_index, "uses the batch index"),
        (scripts.counts_steps_by_index, "uses the batch index"),
        (scripts.looks_up_by_count, "its own count"),
        (scripts.zips, "through zip()"),
        (scripts.caches_its_first_epoch, "through cycle()"),
        (scripts.takes_from_another_iterator, "another iterator"),
        (scripts.fetches_whole_steps, "does not train on at once"),
        (scripts.trains_from_two_loaders, "several loaders"),
    ],
)
def test_a_loop_that_may_count_on_its_position_is_named_and_not_moved(script, cause, tmp_path):
    assert_resumes_as_on_stock(script, tmp_path, 3)
    found = finding("resume-misplaced")
    assert cause in found["action"] and (found["severity"], found["corrected"]) == ("warning", False)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"then": {"batch": 3}}, "saved with batch size 2"),
        ({"then": {"accumulate": 1}}, "accumulation 1"),
        ({"then": {"settings": {"disable": "resume"}}}, "'resume' is in `disable`"),
        ({"then": {"settings": {"mode": "watch"}}}, 'mode="watch"'),
        ({"data": RowStream}, "the stream has no state"),
        ({"saved_by_us": False}, "The checkpoints of this run will tell"),
    ],
)
def test_a_resume_that_cannot_be_proven_is_named_and_not_moved(options, cause, tmp_path):
    assert_resumes_as_on_stock(scripts.begins_again, tmp_path, 2, **options)
    found = finding("resume-misplaced")
    assert cause in found["action"] and (found["severity"], found["step"]) == ("warning", 3)


@pytest.mark.parametrize("step", [1, 2, MID_EPOCH, EPOCH_END])
@pytest.mark.parametrize("saved_by_us", [True, False])
def test_a_warm_start_is_untouched_and_gets_no_warning(saved_by_us, step, tmp_path):
    run(scripts.starts_warm, tmp_path, ours=saved_by_us, saves=[step], **SEEDABLE)
    stock, ours = (run(scripts.starts_warm, tmp_path, step, ours=ours, **SEEDABLE) for ours in (False, True))
    assert ours.weights == stock.weights
    assert not warnings()


def test_other_data_is_begun_from_the_top(tmp_path):
    assert_resumes_as_on_stock(scripts.begins_again, tmp_path, then={"data": lambda: Rows(21)})
    assert "was 22 rows and is now 21 rows" in finding("resume-misplaced")["action"] and not warnings()


class From(Sampler):
    def __init__(self, first):
        self.first = first

    def __len__(self):
        return 22

    def __iter__(self):
        first, self.first = self.first, 0
        return iter(range(first, 22))


def test_a_sampler_that_the_script_has_moved_is_not_moved_again(tmp_path):
    def loading(first):
        return {"loading": lambda: {"shuffle": False, "sampler": From(first)}}

    assert_resumes_as_on_stock(scripts.begins_again, tmp_path, then=loading(8), **loading(0))
    assert "sampler.first has another value" in finding("resume-misplaced")["action"] and not warnings()


def test_a_sampler_of_the_scripts_is_moved_but_not_called_exact(tmp_path):
    options = {"loading": lambda: {"shuffle": False, "sampler": From(0)}}
    assert_resumes_exactly(scripts.begins_again, tmp_path, MID_EPOCH, **options)
    assert not finding("resume-misplaced")["evidence"]["exact"]


def test_skipping_more_than_was_trained_is_named(tmp_path):
    assert_resumes_as_on_stock(scripts.skips_first_batches, tmp_path, then={"overshoots": 2})
    assert finding("resume-misplaced")["advice"].endswith("in this epoch: 4.")
    whole = run(scripts.continues, tmp_path, saves=[MID_EPOCH])
    assert run(scripts.continues, tmp_path, MID_EPOCH, overshoots=2).seen[:5] == whole.seen[17:22]
    assert "passed over 2 batches more" in finding("resume-misplaced")["action"]


def test_a_checkpoint_between_two_updates_is_named(tmp_path, monkeypatch):
    train_on = Job.train_on
    monkeypatch.setattr(Job, "train_on", lambda job, batch: train_on(job, batch) or True)
    assert_resumes_as_on_stock(scripts.begins_again, tmp_path, 3)
    assert "between two updates" in finding("resume-misplaced")["action"]


@pytest.mark.parametrize(("loading", "warned"), [(dict, ["resume-misplaced"]), (in_order, [])])
def test_a_stock_checkpoint_and_a_script_that_skips(loading, warned, tmp_path):
    assert_resumes_as_on_stock(scripts.continues, tmp_path, saved_by_us=False, loading=loading)
    assert warnings() == warned


def test_our_file_is_ignored_once_a_stock_run_has_saved_over_its_checkpoint(tmp_path):
    run(scripts.begins_again, tmp_path, saves=[MID_EPOCH])
    assert_resumes_as_on_stock(scripts.begins_again, tmp_path, saved_by_us=False, seed=4)
    assert (tmp_path / "8" / "observatory_state.json").exists()


def test_a_checkpoint_that_was_removed_does_not_come_back(tmp_path, monkeypatch):
    monkeypatch.setattr(Job, "validate", lambda job: (torch.rand(1), shutil.rmtree(tmp_path / "3", True)))
    run(scripts.begins_again, tmp_path, saves=[3], validates=[3], stop=5)
    assert not (tmp_path / "3").exists()


def test_our_file_holds_no_source(tmp_path):
    run(scripts.begins_again, tmp_path, saves=[3], stop=3)
    content = json.loads((tmp_path / "3" / "observatory_state.json").read_text())["accelerate"]
    assert content["counters"] == {"begins_again.step": [0, 3]} and "enumerate" not in str(content)


def test_no_batch_is_repeated_after_uninstall(tmp_path, monkeypatch):
    whole, train_on = run(scripts.begins_again, tmp_path, saves=[MID_EPOCH]), Job.train_on
    monkeypatch.setattr(Job, "train_on", lambda job, batch: observatory.uninstall() or train_on(job, batch))
    assert run(scripts.begins_again, tmp_path, MID_EPOCH).seen == whole.seen[15:]


@pytest.mark.breaks_a_part
def test_after_a_fault_of_ours_the_loader_is_the_scripts(tmp_path, monkeypatch):
    run(scripts.begins_again, tmp_path, saves=[MID_EPOCH])
    stock = run(scripts.begins_again, tmp_path, MID_EPOCH, ours=False)
    monkeypatch.setattr(plugin, "script_frames", lambda: 1 / 0)
    assert run(scripts.begins_again, tmp_path, MID_EPOCH).weights == stock.weights
    assert "Exact resume" in finding("probe-failed")["message"]


# Two ranks, with 6 batches and 3 steps an epoch.


def resume_on_ranks(folder):
    def resumed(name, script, step, **options):
        whole = run(script, folder / name, saves=[step], **options)
        torch.distributed.barrier()
        second = run(script, folder / name, step, **options)
        torch.distributed.barrier()
        found = findings("resume-misplaced") + findings("resumed") if second.accelerator.is_main_process else []
        return second.seen == whole.seen[-len(second.seen) :], second.weights == whole.weights, found

    def without_file(job, step):
        if step and not job.accelerator.is_main_process:
            job.folder = shutil.copytree(job.folder, folder / "copy", ignore=shutil.ignore_patterns("observatory*"))
        scripts.begins_again(job, step)

    return {
        "mid-epoch": resumed("a", scripts.begins_again, 4),
        "end": resumed("b", scripts.begins_again, 3),
        "skips": resumed("c", scripts.skips_first_batches, 5, **SEEDABLE),
        "stream": resumed("d", scripts.continues, 4, data=StatefulStream),
        "main saves": resumed("e", scripts.begins_again, 4, main_saves=True),
        "no file": resumed("f", without_file, 4),
    }


def test_two_ranks(tmp_path):
    first, second = on_ranks(resume_on_ranks, tmp_path)
    for name in ("mid-epoch", "end", "skips", "stream"):
        assert first[name][:2] == second[name][:2] == (True, True), name
    assert first["main saves"][:2] == second["main saves"][:2] == (True, False)
    assert "no random state of rank 1" in first["main saves"][2][0]["action"]
    assert "rank 1 cannot go to the checkpoint's place" in first["no file"][2][0]["action"]
