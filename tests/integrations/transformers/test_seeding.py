"""A resume where the script seeds its generators for each epoch, or shares one."""

import random

import pytest
import torch
from torch.utils.data import Dataset, RandomSampler
from transformers import Trainer, TrainerCallback

from tests.support.toys import Toy, distance, row, trained


class Noisy(Dataset):
    def __init__(self):
        self.generator, self.shift = torch.Generator().manual_seed(0), 0.0

    def __len__(self):
        return 8

    def __getitem__(self, i):
        return row(i) | {"labels": torch.rand(1, generator=self.generator) + self.shift}


class SeededByEpoch(Noisy):
    def set_epoch(self, epoch):
        self.generator.manual_seed(100 + epoch)


class SharingTheGenerator(Trainer):
    def _get_train_sampler(self, *args):
        return RandomSampler(self.train_dataset, generator=self.train_dataset.generator)


class AtEachEpoch(TrainerCallback):
    def __init__(self, action, data):
        self.action, self.data = action, data

    def on_epoch_begin(self, args, state, control, **kwargs):
        self.action(self.data, state.global_step // 4)


def drawing(data, epoch):
    data.shift = random.random() + torch.rand(1, generator=data.generator)


@pytest.mark.parametrize(
    "action",
    [lambda data, epoch: data.generator.manual_seed(epoch), lambda data, epoch: torch.manual_seed(epoch), drawing],
    ids=["seeds the dataset", "seeds torch", "draws"],
)
@pytest.mark.parametrize("saving", [{"save_strategy": "epoch"}, {"save_steps": 2, "eval_strategy": "epoch"}])
def test_what_a_callback_does_to_a_generator_as_an_epoch_begins_is_not_undone(tmp_path, action, saving):
    def run(**options):
        data = Noisy()
        options |= {"init": {"eval_dataset": data}, "num_train_epochs": 3, **saving}
        return trained(Toy(dropout=0.5), data, AtEachEpoch(action, data), **options)

    right = run(ours=False)
    run(out=tmp_path)
    assert {distance(run(resume=checkpoint), right) for checkpoint in tmp_path.glob("checkpoint-[468]")} == {0}


@pytest.mark.parametrize(("data", "kind"), [(SeededByEpoch, Trainer), (Noisy, SharingTheGenerator)])
def test_the_first_batch_of_a_resume_is_read_with_the_generator_as_it_was(tmp_path, data, kind):
    def run(**options):
        return trained(Toy(), data(), kind=kind, num_train_epochs=2, **options)

    whole = run(out=tmp_path, save_steps=1)
    assert [distance(run(resume=tmp_path / f"checkpoint-{step}"), whole) for step in (2, 4, 5)] == [0] * 3


def test_an_epoch_whose_first_step_died_has_the_same_order_after_the_resume(tmp_path):
    def dying(model, x, loss):
        return torch.empty(1 << 60) if len(model.seen) == 8 else loss

    def run(spoil=None, **options):
        data = Noisy()
        seeding = AtEachEpoch(lambda data, epoch: torch.rand(1), data)
        return trained(Toy(spoil, 0.5), data, seeding, kind=SharingTheGenerator, num_train_epochs=2, **options)

    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        run(dying, out=tmp_path)
    assert distance(run(resume=tmp_path / "checkpoint-4"), run(ours=False)) == 0
