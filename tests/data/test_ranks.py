"""Rows that are split between the ranks twice, or not at all."""

import os

import datasets
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, Subset
from transformers import Trainer

from tests.support.processes import DDP, on_ranks
from tests.support.toys import Stream, Toy, report, row, rows, trained


def loading(sampler, prepared=False):
    class Loading(Trainer):
        def get_train_dataloader(self):
            loader = DataLoader(self.train_dataset, batch_size=8, sampler=sampler(self.train_dataset))
            return self.accelerator.prepare(loader) if prepared else loader

    return Loading


class Slicing(loading(lambda data: None)):
    def compute_loss(self, model, inputs, **kwargs):
        return model(**{name: value[dist.get_rank() :: 2] for name, value in inputs.items()})["loss"]


class ByRank(Stream):
    def __iter__(self):
        return map(row, range(dist.get_rank(), self.n, dist.get_world_size()))


def table():
    return datasets.Dataset.from_list(rows(64))


REPEATED, DROPPED = ["rows-repeated"], ["rows-dropped"]
PLAIN = loading(lambda data: None)
JOBS = {
    "no sampler": (lambda rank: rows(64), PLAIN, REPEATED),
    "whole stream": (lambda rank: Stream(64), PLAIN, REPEATED),
    "distributed sampler": (lambda rank: rows(64), loading(DistributedSampler), []),
    "own shard": (lambda rank: rows(64)[rank::2], PLAIN, []),
    "few rows, with replacement": (lambda rank: rows(20), loading(lambda data: RandomSampler(data, True, 64)), []),
    "each batch sliced": (lambda rank: rows(64), Slicing, []),
    "trainer's own": (lambda rank: table(), Trainer, []),
    "trainer's own stream": (lambda rank: table().to_iterable_dataset(4), Trainer, []),
    "one subset for all": (lambda rank: Subset(rows(128), range(64)), Trainer, []),
    "by node": (lambda rank: split_dataset_by_node(table().to_iterable_dataset(4), rank, 2), Trainer, DROPPED),
    "sharded table": (lambda rank: table().shard(2, rank), Trainer, DROPPED),
    "sliced list": (lambda rank: rows(64)[rank::2], Trainer, DROPPED),
    "stream by rank": (lambda rank: ByRank(64), Trainer, DROPPED),
    "sampler, prepared": (lambda rank: rows(64), loading(DistributedSampler, prepared=True), DROPPED),
    "subset and sampler": (lambda rank: Subset(rows(64), range(rank, 64, 2)), loading(DistributedSampler), DROPPED),
}


def run_each(folder):
    named = {}
    for number, (name, (data, kind, _)) in enumerate(JOBS.items()):
        os.environ["OBSERVATORY_DIR"] = str(folder / str(number))
        trained(Toy(), data(dist.get_rank()), kind=kind, batch=8, max_steps=4, ours={"summary": False}, **DDP)
        dist.barrier()
        codes = (found["code"] for found in report()["findings"])
        named[name] = [code for code in codes if code.startswith("rows-") or code == "probe-failed"]
    return named


def test_each_split_is_judged(tmp_path):
    assert on_ranks(run_each, tmp_path)[0] == {name: expected for name, (*_, expected) in JOBS.items()}
