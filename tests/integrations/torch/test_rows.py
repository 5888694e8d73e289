"""The indices that are noted for a step are those of the rows that the model got."""

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback

from observatory.compat import dataloader as compat
from observatory.engine.rows import StepRows, packed
from observatory.integrations.transformers.loop import TrainerLoop
from tests.support.toys import Stream, Toy, distance, rows, stop_at, trained, trainer


class Unprepared(Trainer):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, batch_size=2, shuffle=True)


class Peeking(TrainerCallback):
    def on_step_end(self, args, state, control, train_dataloader, **kwargs):
        next(iter(train_dataloader.base_dataloader))


def noted_and_seen(data, *callbacks, resume=None, **options):
    noted, seen = [], []

    class Asking(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            noted.append(TrainerLoop.of(built).engine.shared[StepRows].of(state.global_step))
            seen.append(model.seen[sum(map(len, seen)) :])

    built = trainer(Toy(), data, Asking(), *callbacks, **{"num_train_epochs": 2} | options)
    built.train(resume)
    return noted, seen


@pytest.mark.thinned
@pytest.mark.parametrize(
    "options",
    [{"accumulate": 3}, {}, {"kind": Unprepared, "accumulate": 2}, {"dataloader_num_workers": 2},
     {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
     {"eval_strategy": "steps", "eval_steps": 2}],
)  # fmt: skip
def test_each_step_has_its_own_rows(options):
    data = rows(13)
    noted, seen = noted_and_seen(data, init={"eval_dataset": data}, **options)
    assert noted == seen and len(seen) > 4


def test_a_callback_that_reads_the_loader_is_not_the_loop():
    noted, seen = noted_and_seen(rows(8), Peeking())
    assert noted == seen


@pytest.mark.parametrize(("settings", "workers"), [({}, 0), ({"disable": "resume"}, 0), ({"exact": True}, 1)])
def test_rows_that_a_resume_skips_belong_to_no_step(tmp_path, settings, workers):
    plan = {"out": tmp_path, "dataloader_num_workers": workers, "num_train_epochs": 2}
    trained(Toy(), rows(12), stop_at(3), **plan)
    noted, seen = noted_and_seen(rows(12), resume=True, ours=settings, **plan)
    assert noted == seen and len(seen) == 9


def test_a_stream_has_no_indices():
    assert noted_and_seen(Stream(8), max_steps=3)[0] == [None] * 3


@pytest.mark.newest_only
def test_the_dataset_is_read_as_on_stock_and_no_hook_is_left():
    class Drawing(list):
        def __getitem__(self, i):
            draws.append((i, torch.rand(()).item()))
            return super().__getitem__(i)

    before, runs = compat.Iterator.__init__, []
    for ours in (False, True):
        draws = []
        runs.append((trained(Toy(dropout=0.1), Drawing(rows(9)), ours=ours, num_train_epochs=2), draws))
    assert (distance(runs[0][0], runs[1][0]), runs[0][1], compat.Iterator.__init__) == (0, runs[1][1], before)


@pytest.mark.newest_only
def test_only_recent_steps_are_kept_and_only_numbers():
    kept = StepRows()
    for step in range(1, 1001):
        kept.add(step, packed(range(step, step + 1000)))
    assert (kept.of(1), kept.of(1000)[:2]) == (None, [1000, 1001])
    assert (packed(["a secret"]), packed("a secret"), packed([None]), packed(None)) == (None,) * 4
    lazy = iter([1, 2])
    assert (packed(lazy), list(lazy), packed(torch.tensor([1, 2]))) == (None, [1, 2], packed(1) + packed((2,)))
