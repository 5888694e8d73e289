"""A resumed run equals the uninterrupted one."""

import functools
import inspect
import json
import multiprocessing
import random
import shutil
from pathlib import Path

import datasets
import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from transformers import DataCollatorForLanguageModeling, EarlyStoppingCallback, Trainer, TrainerCallback
from transformers.trainer_pt_utils import LengthGroupedSampler

from observatory import CheckpointError, ObservatoryCallback
from observatory.snapshots.random_state import RandomState, capture_random
from tests.support.toys import (
    RELEASE,
    AfterStep,
    Stream,
    Toy,
    distance,
    finding,
    findings,
    llama,
    logged,
    recorded,
    report,
    row,
    rows,
    stop_at,
    text,
    times_seen,
    trained,
    trainer,
    warnings,
)

BY_LENGTH = {"group_by_length": True} if RELEASE < (5, 0) else {"train_sampling_strategy": "group_by_length"}


def noisy(i):
    """Draws from every generator, as masking and augmentation do."""
    return row(i) | {"labels": torch.rand(1) + random.random() + np.random.rand()}


class NoisyRows(torch.utils.data.Dataset):
    def __len__(self):
        return 13

    def __getitem__(self, i):
        return noisy(i)


class NoisyStream(Stream):
    def __iter__(self):
        return map(noisy, range(self.n))


class StatefulStream(Stream):
    def __init__(self, n):
        super().__init__(n)
        self.next, self.start, self.read = 0, 0, 0

    def __iter__(self):
        self.next, self.start = self.start, 0
        while self.next < self.n:
            self.next += 1
            self.read += 1
            yield noisy(self.next - 1)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.start = state["next"]


class PlainLoader(Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, batch_size=2, shuffle=True)


class OwnGenerator(Trainer):
    def _get_train_sampler(self, *args):
        return torch.utils.data.WeightedRandomSampler([1] * 13, 13, generator=torch.Generator().manual_seed(3))


class EachRowThrice(Trainer):
    def _get_train_sampler(self, *args):
        return [*range(len(self.train_dataset))] * 3


class Batches:
    """As torchdata's are: no plain BatchSampler, and with a generator that each pass moves on."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(3)

    def __len__(self):
        return 7

    def __iter__(self):
        return (batch.tolist() for batch in torch.randperm(13, generator=self.generator).split(2))


class OwnBatches(Trainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(torch.utils.data.DataLoader(self.train_dataset, batch_sampler=Batches()))


def loading(**options):
    """A Trainer with an unprepared loader. The options are made anew for each."""

    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, 2, **{name: make() for name, make in options.items()})

    return type("Loading", (Trainer,), {"get_train_dataloader": get_train_dataloader})


def sampling(make):
    return type("Sampling", (Trainer,), {"_get_train_sampler": lambda self, *args: make()})


def seeded():
    return torch.Generator().manual_seed(3)


class NumpyOrder(torch.utils.data.Sampler):
    def __init__(self):
        self.rng = np.random.default_rng(1)

    def __len__(self):
        return 13

    def __iter__(self):
        return iter(self.rng.permutation(13).tolist())


class RewoundByEpoch(StatefulStream):
    def set_epoch(self, epoch):
        self.start = 0


def hub_stream(shuffled):
    stream = datasets.Dataset.from_list([{"x": [float(i)], "labels": [i % 3.0]} for i in range(13)])
    stream = stream.to_iterable_dataset(num_shards=2)
    return stream.shuffle(seed=1, buffer_size=4) if shuffled else stream


def with_lengths():
    return [r | {"input_ids": torch.ones(1 + i % 5)} for i, r in enumerate(rows(13))]


KINDS = {
    "list": (lambda: rows(13), {}),
    "random rows": (NoisyRows, {}),
    "random rows, one batch a step": (NoisyRows, {"accumulate": 1, "batch": 4}),
    "random rows in workers": (NoisyRows, {"dataloader_num_workers": 2, "ours": {"exact": True}}),
    "persistent workers": (lambda: rows(13), {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}),
    "unprepared loader": (NoisyRows, {"kind": PlainLoader}),
    "unseeded order": (NoisyRows, {"accelerator_config": {"use_seedable_sampler": False}}),
    "sampler with a generator": (lambda: rows(13), {"kind": OwnGenerator}),
    "sampler with a generator, and a worker": (lambda: rows(13), {"kind": OwnGenerator, "dataloader_num_workers": 1}),
    "batch sampler with a generator": (lambda: rows(13), {"kind": OwnBatches}),
    "grouped by length": (with_lengths, BY_LENGTH),
    "evaluated by epoch": (NoisyRows, {"eval_strategy": "epoch", "init": {"eval_dataset": NoisyRows()}}),
    "stream": (lambda: NoisyStream(13), {}),
    "stream with state": (lambda: StatefulStream(13), {}),
    "datasets stream": (lambda: hub_stream(False), {}),
    "shuffled datasets stream": (lambda: hub_stream(True), {}),
    "stream that set_epoch rewinds": (lambda: RewoundByEpoch(13), {}),
    "unprepared loader with a worker": (
        lambda: rows(13),
        {"kind": loading(shuffle=lambda: True, num_workers=lambda: 1)},
    ),
    "sampler with numpy's generator": (lambda: rows(13), {"kind": sampling(NumpyOrder), "dataloader_num_workers": 1}),
    "grouped in stretches of its own": (
        lambda: rows(13),
        {"kind": sampling(lambda: LengthGroupedSampler(2, lengths=[*range(1, 14)]))},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.thinned
def test_a_resume_from_any_step_is_bit_identical(tmp_path, kind):
    data, options = KINDS[kind]
    plan = {"accumulate": 2, "max_steps": 10} | options
    whole = trained(Toy(dropout=0.3), data(), out=tmp_path / "whole", save_steps=1, **plan)
    for step in (1, 3, 4, 6, 10):
        resumed = trained(Toy(dropout=0.3), data(), resume=tmp_path / f"whole/checkpoint-{step}", **plan)
        assert (step, resumed.state.global_step, distance(resumed, whole)) == (step, 10, 0)
        assert report()["steps"] == 10 - step


@pytest.mark.parametrize(
    "kind",
    ["random rows, one batch a step", "stream", "stream with state", "grouped by length", "sampler with a generator"],
)
def test_a_resume_of_a_resume_is_bit_identical(tmp_path, kind):
    data, options = KINDS[kind]
    plan = {"max_steps": 9} | options
    whole = trained(Toy(dropout=0.3), data(), **plan)
    for stop in range(1, 10):
        last = trained(Toy(dropout=0.3), data(), stop_at(stop), out=tmp_path / "run", resume=stop > 1 or None, **plan)
    assert distance(last, whole) == 0


@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step"])
def test_a_checkpoint_from_within_the_next_step_resumes_exactly(tmp_path, event):
    """As Trainer's own on SIGTERM does."""

    def save(self, args, state, control, **kwargs):
        if state.global_step == 2:
            built._save_checkpoint(built.model, None)

    plan, saving = {"accumulate": 2, "batch": 1, "max_steps": 6}, type("Saving", (TrainerCallback,), {event: save})
    built = trainer(Toy(dropout=0.3), NoisyRows(), saving(), out=tmp_path, **plan)
    built.train()
    assert distance(built, trained(Toy(dropout=0.3), NoisyRows(), **plan)) == 0
    assert distance(built, trained(Toy(dropout=0.3), NoisyRows(), resume=tmp_path / "checkpoint-2", **plan)) == 0


def test_the_evaluation_that_a_stop_in_mid_epoch_causes_does_not_move_the_random_state(tmp_path):
    plan = {"eval_strategy": "epoch", "save_strategy": "epoch", "init": {"eval_dataset": NoisyRows()}}
    trained(Toy(dropout=0.3), rows(13), stop_at(3), out=tmp_path / "run", **plan)
    resumed = trained(Toy(dropout=0.3), rows(13), out=tmp_path / "run", resume=True, **plan)
    assert distance(resumed, trained(Toy(dropout=0.3), rows(13), **plan)) == 0


@pytest.mark.parametrize("stage", [lambda s: s.map(lambda row: row), lambda s: s.filter(lambda row: row["x"][0] != 1)])
def test_a_mapped_or_filtered_stream_loses_no_row(tmp_path, stage):
    whole = trained(Toy(), stage(hub_stream(False)), out=tmp_path, max_steps=6, save_steps=2)
    resumed = trained(Toy(), stage(hub_stream(False)), resume=tmp_path / "checkpoint-2", max_steps=6)
    assert resumed.model.seen == whole.model.seen[4:]


@pytest.mark.parametrize(("count", "accumulate"), [(12, 1), (12, 2), (13, 4)])
def test_an_unprepared_loader_with_a_generator_is_read_as_by_trainer_and_resumes(tmp_path, count, accumulate):
    plan = {"kind": loading(shuffle=lambda: True, generator=seeded), "accumulate": accumulate, "num_train_epochs": 3}
    whole = trained(Toy(), rows(count), out=tmp_path, save_steps=1, **plan)
    assert distance(trained(Toy(), rows(count), resume=tmp_path / "checkpoint-1", **plan), whole) == 0
    if count == 12:  # which no release miscounts
        assert whole.model.seen == trained(Toy(), rows(count), ours=False, **plan).model.seen


def test_a_foreign_checkpoint_of_a_script_that_seeds_each_epoch_resumes_exactly(tmp_path):
    class Seeding(TrainerCallback):
        def on_epoch_begin(self, args, state, control, **kwargs):
            transformers.set_seed(int(state.epoch or 0))

    plan = {"kind": PlainLoader, "num_train_epochs": 2}
    whole = trained(Toy(), rows(12), Seeding(), out=tmp_path, ours=False, save_steps=8, **plan)
    assert distance(trained(Toy(), rows(12), Seeding(), resume=tmp_path / "checkpoint-8", **plan), whole) == 0


def test_a_streams_own_state_spares_reading_it_again(tmp_path):
    trained(Toy(), StatefulStream(100), stop_at(40), out=tmp_path, max_steps=45)
    resumed = trained(Toy(), stream := StatefulStream(100), out=tmp_path, resume=True, max_steps=45)
    assert (resumed.model.seen, stream.read) == (list(range(80, 90)), 12)


@pytest.mark.parametrize("written_by_us", [True, False])
@pytest.mark.parametrize(
    ("before", "after"),
    [((2, 1), (2, 2)), ((2, 2), (2, 1)), ((2, 1), (3, 1)), ((4, 2), (3, 5)), ((3, 1), (8, 2)), ((5, 2), (1, 1))],
)
def test_another_shape_loses_no_row_and_keeps_its_share_of_the_schedule(tmp_path, before, after, written_by_us):
    plan = {"out": tmp_path, "num_train_epochs": 3}
    first = trained(Toy(), rows(40), stop_at(7), batch=before[0], accumulate=before[1], ours=written_by_us, **plan)
    second = trained(Toy(), rows(40), batch=after[0], accumulate=after[1], resume=True, logging_steps=1, **plan)
    assert times_seen(first.model.seen, second.model.seen) == {3: 40}
    assert (second.state.epoch, second.state.global_step, second.lr_scheduler.get_last_lr()[0]) == (
        3,
        second.state.max_steps,
        0,
    )
    rate = recorded("step")[0]["lr"]
    assert rate / 1e-2 == pytest.approx(1 - len(first.model.seen) / 120, abs=after[0] * after[1] / 120)
    assert finding("resume-misplaced")["evidence"]["exact"]
    assert "Resume with the checkpoint's" in finding("resume-misplaced")["advice"]


@pytest.mark.parametrize("written_by_us", [True, False])
def test_a_sampler_that_repeats_rows_goes_on_at_its_place_with_another_batch_size(tmp_path, written_by_us):
    plan = {"out": tmp_path, "kind": EachRowThrice}
    first = trained(Toy(), rows(10), stop_at(7), ours=written_by_us, **plan)
    second = trained(Toy(), rows(10), resume=True, batch=3, **plan)
    assert first.model.seen + second.model.seen == [*range(10)] * 3


def test_watching_does_not_call_a_resume_in_a_new_order_exact(tmp_path):
    plan = {"out": tmp_path, "kind": OwnGenerator, "num_train_epochs": 2}
    trained(Toy(), rows(13), stop_at(9), **plan)
    trained(Toy(), rows(13), resume=True, ours={"mode": "watch"}, **plan)
    assert finding("resume-misplaced")["evidence"]["exact"] is False


@pytest.mark.parametrize("data", [lambda: rows(41), with_lengths])
def test_the_shape_can_change_twice_in_one_pass(tmp_path, data):
    options = BY_LENGTH if "input_ids" in data()[0] else {}
    seen, shapes = [], [(2, 1, 1), (3, 2, 2), (3, 2, 3), (1, 3, 4), (4, 1, 99)]
    for batch, accumulate, stop in shapes:
        plan = {"batch": batch, "accumulate": accumulate, "num_train_epochs": 2, "resume": stop > 1 or None} | options
        seen += trained(Toy(), data(), stop_at(stop), out=tmp_path, **plan).model.seen
    assert times_seen(seen) == {2: len(data())}


@pytest.mark.parametrize("written_by_us", [True, False])
@pytest.mark.parametrize("stop", [2, 5, 7])
def test_a_stream_goes_on_at_its_row_with_another_batch_size(tmp_path, stop, written_by_us):
    first = trained(Toy(), Stream(10), stop_at(stop), out=tmp_path, max_steps=12, ours=written_by_us)
    second = trained(Toy(), Stream(10), out=tmp_path, resume=True, batch=3, max_steps=12)
    seen = first.model.seen + second.model.seen
    assert (seen, second.state.global_step) == ([i % 10 for i in range(len(seen))], 12)


class InPairs(Trainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(torch.utils.data.DataLoader(self.train_dataset, batch_size=2))


@pytest.mark.parametrize("data", [Stream, rows])
def test_a_foreign_checkpoint_of_a_loader_that_ignores_the_batch_size_goes_on_at_its_row(tmp_path, data):
    plan = {"kind": InPairs, "batch": 8, "max_steps": 6, "out": tmp_path}
    whole = trained(Toy(), data(26), ours=False, save_steps=3, **plan)
    resumed = trained(Toy(), data(26), resume=tmp_path / "checkpoint-3", **plan)
    assert (resumed.model.seen, distance(resumed, whole), warnings()) == ([*range(6, 12)], 0, [])


def test_max_steps_changed_along_with_the_shape_means_the_same_work(tmp_path):
    first = trained(Toy(), rows(40), stop_at(12), out=tmp_path, max_steps=20)
    second = trained(Toy(), rows(40), out=tmp_path, resume=True, accumulate=2, max_steps=10)
    assert times_seen(first.model.seen, second.model.seen) == {1: 40}


def test_max_steps_is_reached_although_the_new_shape_needs_more_passes(tmp_path):
    trained(Toy(), rows(8), stop_at(6), out=tmp_path, accumulate=4, max_steps=12)
    assert trained(Toy(), rows(8), out=tmp_path, resume=True, max_steps=12).state.global_step == 12


def test_a_finished_run_can_be_extended(tmp_path):
    first = trained(Toy(), rows(10), out=tmp_path, save_strategy="epoch", accumulate=2)
    second = trained(Toy(), rows(10), out=tmp_path, resume=True, accumulate=2, num_train_epochs=3)
    assert (second.state.global_step, times_seen(first.model.seen, second.model.seen)) == (9, {3: 10})


def test_ignore_data_skip_starts_the_pass_again(tmp_path):
    first = trained(Toy(), rows(20), stop_at(4), out=tmp_path)
    second = trained(Toy(), rows(20), out=tmp_path, resume=True, ignore_data_skip=True)
    assert (second.state.global_step, second.model.seen[:8]) == (10, first.model.seen)


def test_our_checkpoint_resumes_under_a_stock_trainer(tmp_path):
    whole = trained(Toy(), rows(20), out=tmp_path, save_steps=4)
    assert distance(trained(Toy(), rows(20), ours=False, resume=tmp_path / "checkpoint-4"), whole) == 0


def test_watching_names_a_wrong_resume_and_leaves_it(tmp_path):
    trained(Toy(), rows(40), stop_at(5), out=tmp_path, ours={"mode": "watch"})
    assert not list(tmp_path.glob("checkpoint-5/observatory*"))
    plan = {"resume": tmp_path / "checkpoint-5", "accumulate": 2}
    stock, watched = (trained(Toy(), rows(40), ours=ours, **plan) for ours in (False, {"mode": "watch"}))
    assert (watched.model.seen, logged(watched, "epoch")) == (stock.model.seen, logged(stock, "epoch"))
    assert "stopped at row 10 of epoch 1. Trainer would go on at row 20" in finding("resume-misplaced")["message"]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_added_late_it_names_the_resume_that_it_cannot_correct(tmp_path, accumulate):
    trained(Toy(), rows(40), stop_at(5), out=tmp_path)
    stock = trained(Toy(), rows(40), ours=False, resume=tmp_path / "checkpoint-5", accumulate=accumulate)
    late = trainer(Toy(), rows(40), ours=False, accumulate=accumulate)
    late.add_callback(ObservatoryCallback())
    late.train(str(tmp_path / "checkpoint-5"))
    assert distance(late, stock) == 0
    assert bool(findings("resume-misplaced")) == bool(findings("correction-unavailable")) == (accumulate == 2)


def test_an_order_that_a_foreign_checkpoint_does_not_tell_is_called_inexact(tmp_path):
    trained(Toy(), with_lengths(), stop_at(2), out=tmp_path, ours=False, **BY_LENGTH)
    trained(Toy(), with_lengths(), out=tmp_path, resume=True, **BY_LENGTH)
    assert finding("resume-misplaced")["evidence"]["exact"] is False


@pytest.mark.parametrize(
    ("data", "options"), [(with_lengths, BY_LENGTH), (lambda: NoisyStream(13), {"dataloader_num_workers": 1})]
)
def test_the_first_pass_of_a_foreign_checkpoint_is_drawn_as_it_was(tmp_path, data, options):
    plan = {"out": tmp_path, "max_steps": 6} | options
    whole = trained(Toy(), data(), ours=False, save_steps=2, **plan)
    assert distance(trained(Toy(), data(), resume=tmp_path / "checkpoint-2", **plan), whole) == 0


def test_our_file_may_be_damaged_but_not_of_a_newer_format(tmp_path):
    whole = trained(Toy(), rows(20), out=tmp_path, save_steps=4)
    ours = tmp_path / "checkpoint-4/observatory_state.json"
    ours.write_text(ours.read_text()[:100])
    assert distance(trained(Toy(), rows(20), resume=ours.parent), whole) == 0
    ours.write_text('{"format": 2}')
    with pytest.raises(CheckpointError, match="format 2"):
        trained(Toy(), rows(20), resume=ours.parent)


def test_a_checkpoint_that_is_marked_as_cut_off_is_passed_over(tmp_path):
    trained(Toy(), rows(16), out=tmp_path, save_steps=4)
    (tmp_path / "checkpoint-8/checkpoint-is-incomplete.txt").touch()
    trained(Toy(), rows(16), out=tmp_path, resume=True)
    assert finding("resumed")["evidence"]["checkpoint_step"] == 4


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10])


TEARS = [Path.unlink, cut_short, lambda path: path.write_bytes(b"")]


@pytest.mark.parametrize("tear", TEARS)
@pytest.mark.parametrize("name", ["trainer_state.json", "model.safetensors", "optimizer.pt", "scheduler.pt"])
def test_a_torn_checkpoint_is_passed_over_and_nothing_is_deleted(tmp_path, name, tear):
    whole = trained(Toy(), rows(20), out=tmp_path, max_steps=6, save_steps=2)
    shutil.rmtree(tmp_path / "checkpoint-6")
    tear(tmp_path / "checkpoint-4" / name)
    files = sorted(tmp_path.glob("checkpoint-*/*"))
    assert distance(trained(Toy(), rows(20), out=tmp_path, max_steps=6, resume=True), whole) == 0
    assert finding("checkpoint-incomplete")["evidence"]["checkpoint"].endswith("checkpoint-4")
    assert (report()["steps"], sorted(tmp_path.glob("checkpoint-*/*"))) == (4, files)
    if tear is Path.unlink and name.endswith(".pt"):
        return
    with pytest.raises(CheckpointError, match=r"checkpoint-4: .*(missing|cut short).*last whole one is .*checkpoint-2"):
        trained(Toy(), rows(20), resume=tmp_path / "checkpoint-4")


OTHERS = ["._model.safetensors", "._optimizer.pt", "ema.pt", "ema.safetensors", "model_v2.bin", "rng_state_7.pth"]
OTHERS += ["pytorch_model.bin", "mine.index.json", "export/model.safetensors", "export/trainer_state.json"]


def test_files_that_trainer_does_not_read_tear_no_checkpoint(tmp_path):
    whole = trained(Toy(), rows(20), out=tmp_path, save_steps=4)
    (tmp_path / "checkpoint-4/export").mkdir()
    for name in OTHERS:
        (tmp_path / "checkpoint-4" / name).write_bytes(b"\0\5\26\7")
    assert (distance(trained(Toy(), rows(20), resume=tmp_path / "checkpoint-4"), whole), warnings()) == (0, [])


@pytest.mark.parametrize("tear", TEARS)
@pytest.mark.parametrize("pattern", ["model-00002-*", "adapter_model.safetensors"])
def test_a_torn_shard_or_adapter_is_seen(tmp_path, pattern, tear):
    def model():
        if pattern.startswith("adapter"):
            return peft.get_peft_model(llama(1, 16), peft.LoraConfig(task_type="CAUSAL_LM"))
        base = llama(1, 16)
        base.save_pretrained = functools.partial(base.save_pretrained, max_shard_size="20KB")
        return base

    trained(model(), text(8, 8), out=tmp_path, save_steps=2)
    tear(next(tmp_path.glob(f"checkpoint-4/{pattern}")))
    trained(model(), text(8, 8), out=tmp_path, resume=True)
    assert "Resumed from checkpoint-2" in finding("checkpoint-incomplete")["action"]


def test_with_no_whole_checkpoint_the_error_says_what_is_wrong(tmp_path):
    trained(Toy(), rows(4), out=tmp_path, save_steps=2)
    cut_short(tmp_path / "checkpoint-2/optimizer.pt")
    with pytest.raises(CheckpointError, match=r"checkpoint-2: optimizer\.pt is cut short"):
        trained(Toy(), rows(4), out=tmp_path, resume=True)


@pytest.mark.parametrize("named", [False, True])
def test_a_checkpoint_without_its_optimizer_is_resumed_if_it_is_named_or_the_only_one(tmp_path, named):
    trained(Toy(), rows(20), stop_at(4), out=tmp_path, save_steps=2 if named else 4)
    (tmp_path / "checkpoint-4/optimizer.pt").unlink()
    trained(Toy(), rows(20), out=tmp_path, resume=tmp_path / "checkpoint-4" if named else True)
    assert (report()["steps"], findings("checkpoint-incomplete")) == (6, [])
    assert "no optimizer" in str(finding("resume-misplaced"))


def test_an_optimizer_that_the_script_saves_in_its_own_format_is_not_judged(tmp_path):
    class Zipping(Trainer):
        def _save_optimizer_and_scheduler(self, folder):
            Path(folder, "optimizer.pt").write_bytes(b"\x1f\x8b")

        def _load_optimizer_and_scheduler(self, folder):
            pass

    trained(Toy(), rows(20), stop_at(4), kind=Zipping, out=tmp_path, save_steps=4)
    trained(Toy(), rows(20), kind=Zipping, out=tmp_path, resume=True)
    assert (report()["steps"], findings("checkpoint-incomplete")) == (6, [])


def test_rotation_does_not_prefer_the_torn_checkpoint(tmp_path):
    trained(Toy(), rows(20), out=tmp_path, save_steps=5)
    cut_short(tmp_path / "checkpoint-10/optimizer.pt")
    trained(Toy(), rows(20), stop_at(7), out=tmp_path, resume=True, save_total_limit=1)
    assert (tmp_path / "checkpoint-7/trainer_state.json").exists()


def test_a_checkpoint_of_the_model_only_is_whole(tmp_path):
    trained(Toy(), rows(20), stop_at(4), out=tmp_path, save_only_model=True)
    assert trained(Toy(), rows(20), out=tmp_path, resume=True).state.global_step == 10
    assert findings("checkpoint-incomplete") == []


def test_watching_names_a_torn_checkpoint_and_lets_trainer_try_it(tmp_path):
    trained(Toy(), rows(20), stop_at(4), out=tmp_path, save_steps=2)
    (tmp_path / "checkpoint-4/optimizer.pt").unlink()
    trained(Toy(), rows(20), out=tmp_path, resume=True, ours={"mode": "watch"})
    assert (report()["steps"], finding("checkpoint-incomplete")["action"][:19]) == (6, "Nothing was changed")


def test_persistent_workers_that_draw_random_numbers_are_named_as_inexact(tmp_path):
    options = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "max_steps": 10, "out": tmp_path}
    trained(Toy(), NoisyRows(), stop_at(8), **options)
    trained(Toy(), NoisyRows(), resume=True, **options)
    found = finding("resumed")
    assert (found["evidence"]["exact"], "Persistent workers" in found["action"], report()["steps"]) == (False, True, 2)


class CountedRows(NoisyRows):
    def __init__(self):
        self.loaded = multiprocessing.Value("i", 0)

    def __getitem__(self, i):
        self.loaded.value += 1
        return super().__getitem__(i)


@pytest.mark.parametrize(("exact", "loaded"), [(False, 5), (True, 13)])
def test_workers_load_the_skipped_rows_only_for_an_exact_resume(tmp_path, exact, loaded):
    plan = {"dataloader_num_workers": 1, "ours": {"exact": exact}}
    whole = trained(Toy(), CountedRows(), out=tmp_path, save_steps=4, **plan)
    resumed = trained(Toy(), data := CountedRows(), resume=tmp_path / "checkpoint-4", **plan)
    assert (data.loaded.value, resumed.model.seen) == (loaded, whole.model.seen[8:])
    found = finding("resumed")
    assert (found["evidence"]["exact"], "exact=True" in found["action"]) == (exact, not exact)


def test_a_callback_that_looks_at_a_batch_does_not_spoil_the_checkpoint(tmp_path):
    class Peek(TrainerCallback):
        def on_log(self, args, state, control, train_dataloader, **kwargs):
            kept = capture_random()
            next(iter(train_dataloader))
            kept.restore()

    whole = trained(Toy(), NoisyRows(), Peek(), out=tmp_path, save_steps=3, logging_steps=3)
    assert distance(trained(Toy(), NoisyRows(), resume=tmp_path / "checkpoint-3"), whole) == 0


class WithOwnGenerators(NoisyRows):
    def __init__(self):
        self.python, self.torch, self.system = random.Random(1), torch.Generator().manual_seed(1), random.SystemRandom()
        self.numpy, self.legacy = np.random.default_rng(1), np.random.RandomState(1)

    def __getitem__(self, i):
        noise = self.python.random() + self.numpy.random() + self.legacy.randn()
        return row(i) | {"labels": torch.rand(1, generator=self.torch) + noise}


class AroundThose(NoisyRows):
    def __init__(self):
        self.python, self.dataset = random.Random(2), WithOwnGenerators()

    def __getitem__(self, i):
        return self.dataset[i] | {"x": torch.tensor([self.python.random()])}


def seeded_masking():
    if "seed" not in inspect.signature(DataCollatorForLanguageModeling).parameters:
        pytest.skip("this release's collator takes no seed")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(256)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", mask_token="1")
    collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=7)
    return llama(1, 16), [{"input_ids": each["input_ids"]} for each in text(13, 16)], {"data_collator": collator}


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"dataloader_num_workers": 1, "ours": {"exact": True}},
        {"eval_strategy": "steps", "eval_steps": 1},
        {"eval_strategy": "epoch"},
    ],
    ids=["plain", "a worker", "evaluating at each step", "at each epoch"],
)
@pytest.mark.parametrize("job", [lambda: (Toy(), WithOwnGenerators(), {}), seeded_masking], ids=["dataset", "collator"])
@pytest.mark.thinned
def test_the_generators_of_a_dataset_or_a_collator_go_on_where_they_were(tmp_path, job, how):
    def run(**options):
        model, data, init = job()
        return trained(model, data, init=init | {"eval_dataset": data}, accumulate=2, max_steps=7, **how, **options)

    whole = run(out=tmp_path, save_steps=1)
    assert [distance(run(resume=tmp_path / f"checkpoint-{step}"), whole) for step in (2, 3, 4, 5)] == [0] * 4


def test_the_datas_generators_are_saved_as_they_were_before_the_evaluation_that_a_stop_causes(tmp_path):
    def run(*callbacks, **options):
        data, plan = AroundThose(), {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 2}
        return trained(Toy(), data, *callbacks, init={"eval_dataset": data}, **plan, **options)

    run(AfterStep(lambda step, control: setattr(control, "should_training_stop", step == 2)), out=tmp_path)
    assert distance(run(resume=tmp_path / "checkpoint-2"), run()) == 0


@pytest.mark.parametrize("step", [3, 4, 7], ids=["after an evaluation", "in mid-epoch", "between epochs"])
def test_the_datas_generators_are_saved_as_they_were_before_a_step_that_died(tmp_path, step):
    def dying(model, x, loss):
        return torch.empty(1 << 60) if model.training and len(model.seen) >= min(2 * step, 13) else loss

    def run(spoil=None, **options):
        data, plan = WithOwnGenerators(), {"eval_strategy": "steps", "eval_steps": 3, "num_train_epochs": 2}
        return trained(Toy(spoil), data, init={"eval_dataset": data}, **plan, **options)

    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        run(dying, out=tmp_path)
    assert distance(run(resume=tmp_path / f"checkpoint-{step}"), run()) == 0


def test_the_evaluation_at_the_start_of_a_resume_uses_up_no_patience(tmp_path):
    def run(**options):
        options |= {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "eval_on_start": True}
        options |= {"load_best_model_at_end": True, "restore_callback_states_from_checkpoint": True}
        init = {"eval_dataset": rows(2)}
        return trained(Toy(), rows(40), EarlyStoppingCallback(3), init=init, learning_rate=0.0, **options)

    last = run(out=tmp_path).state.global_step
    assert (run(resume=tmp_path / "checkpoint-2").state.global_step, last) == (4, 4)


@pytest.mark.skipif(RELEASE < (4, 49), reason="early stopping needs load_best_model_at_end in this release")
@pytest.mark.parametrize("step", [2, 4])
def test_the_evaluation_that_a_checkpoint_came_before_counts_for_early_stopping(tmp_path, step):
    def run(**options):
        options |= {"eval_strategy": "epoch", "save_steps": 2, "metric_for_best_model": "loss", "num_train_epochs": 4}
        init = {"eval_dataset": rows(2)}
        return trained(Toy(), rows(4), EarlyStoppingCallback(1), init=init, learning_rate=0.0, **options)

    last = run(out=tmp_path).state.global_step
    assert (run(resume=tmp_path / f"checkpoint-{step}").state.global_step, last) == (4, 4)
    assert warnings() == []


def test_an_epoch_that_was_cut_short_before_the_checkpoint_raises_no_alarm_after_it(tmp_path):
    def run(**options):
        cut = AfterStep(lambda step, control: step == 2 and setattr(control, "should_epoch_stop", True))
        return trained(Toy(), rows(10), cut, num_train_epochs=3, **options)

    whole = run(out=tmp_path, save_steps=4)
    assert (distance(run(resume=tmp_path / "checkpoint-4"), whole), "steps-off-plan" in warnings()) == (0, False)


def test_a_generator_that_is_of_another_kind_now_starts_anew(tmp_path):
    trained(Toy(), WithOwnGenerators(), stop_at(2), out=tmp_path)
    changed = WithOwnGenerators()
    changed.python, changed.numpy = changed.numpy, changed.python
    assert (len(trained(Toy(), changed, out=tmp_path, resume=True).model.seen), warnings()) == (9, [])


@pytest.fixture
def numpy_generator_restored():
    before = np.random.get_bit_generator()
    yield
    np.random.set_bit_generator(before)


@pytest.mark.usefixtures("numpy_generator_restored")
@pytest.mark.filterwarnings("ignore:get_state and legacy")  # from Trainer's own save
def test_numpys_global_generator_may_be_of_another_kind(tmp_path):
    def run(**options):
        built = trainer(Toy(), NoisyRows(), **options)
        np.random.set_bit_generator(np.random.PCG64(1))
        return built

    (whole := run(out=tmp_path, save_steps=3)).train()
    assert warnings() == []
    (resumed := run()).train(str(tmp_path / "checkpoint-3"))
    assert distance(resumed, whole) == 0


@pytest.mark.usefixtures("numpy_generator_restored")
def test_a_numpy_state_that_holds_arrays_comes_back_from_json():
    np.random.set_bit_generator(np.random.Philox(1))
    saved, drawn = json.dumps(capture_random().to_json()), np.random.rand()
    RandomState.from_json(json.loads(saved)).restore()
    assert np.random.rand() == drawn


@pytest.mark.parametrize("resumed_with", [2, 4])
def test_a_resume_after_a_callback_changed_the_accumulation_loses_no_row(tmp_path, resumed_with):
    class Widens(TrainerCallback):
        def on_epoch_end(self, args, state, control, **kwargs):
            args.gradient_accumulation_steps = 4

    first = trained(Toy(), rows(32), Widens(), stop_at(10), accumulate=2, num_train_epochs=3, out=tmp_path)
    rest = trained(Toy(), rows(32), accumulate=resumed_with, num_train_epochs=3, resume=tmp_path / "checkpoint-10")
    assert times_seen(first.model.seen, rest.model.seen) == {3: 32}
