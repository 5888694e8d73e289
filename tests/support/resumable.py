"""Accelerate scripts that save and resume, in the ways that real ones are written. None mentions Observatory."""

import argparse
import itertools
import math
import random
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import GradientAccumulationPlugin, ProjectConfiguration, set_seed
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm.auto import tqdm


class Rows(Dataset):
    """With `noisy`, each row draws from all three global generators, as augmentation does."""

    def __init__(self, count=22, noisy=True):
        self.count, self.noisy = count, noisy

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        noise = torch.rand(()).item() + random.random() + np.random.rand() if self.noisy else 0.0
        return {"row": index, "x": torch.tensor([index / 10, noise], dtype=torch.float32)}


class RowStream(IterableDataset):
    def __iter__(self):
        return (Rows()[index] for index in range(22))


class StatefulStream(IterableDataset):
    def __init__(self):
        self.state = {"next": 0}

    def __iter__(self):
        while self.state["next"] < 22:
            self.state["next"] += 1
            yield Rows()[self.state["next"] - 1]
        self.state["next"] = 0

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = dict(state)


class Job:
    """What the scripts have in common. An epoch has 11 batches, and so a short last step under accumulation."""

    def __init__(self, folder, *, data=Rows, batch=2, accumulate=2, epochs=3, seed=3, dropout=0.3, **options):
        self.folder, self.accumulate, self.epochs, self.options = Path(folder), accumulate, epochs, options
        self.accelerator = Accelerator(
            cpu=not options.get("on_device"),
            gradient_accumulation_plugin=GradientAccumulationPlugin(accumulate, **options.get("syncing", {})),
            dataloader_config=DataLoaderConfiguration(**options.get("config", {})),
            project_config=ProjectConfiguration(str(folder), automatic_checkpoint_naming="automatic" in options),
        )
        set_seed(seed, device_specific=True)
        model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(dropout), torch.nn.Linear(8, 1))
        optimizer, dataset = torch.optim.AdamW(model.parameters(), 1e-2), data()
        loading = {"shuffle": not isinstance(dataset, IterableDataset)} | options.get("loading", dict)()
        loader, held_out = DataLoader(dataset, batch, **loading), DataLoader(Rows(4), 2)
        prepared = self.accelerator.prepare(model, optimizer, loader, held_out)
        self.model, self.optimizer, self.loader, self.held_out = prepared
        self.batches = math.ceil(22 / batch / self.accelerator.num_processes)
        self.per_epoch = math.ceil(self.batches / accumulate)
        self.seen = []  # the rows of each batch that was trained on

    def load(self, step):
        """Returns the epoch to begin with, and the batches of it that are done."""
        if step:
            self.accelerator.load_state(None if "automatic" in self.options else str(self.folder / str(step)))
        return step // self.per_epoch, step % self.per_epoch * self.accumulate

    def train_on(self, batch):
        """Returns whether that made an update."""
        self.seen.append(batch["row"].tolist())
        with self.accelerator.accumulate(self.model):
            self.accelerator.backward((self.model(batch["x"]) - 1).square().mean())
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self.accelerator.sync_gradients

    def after(self, step):
        """Saves and validates. Returns whether to stop."""
        saves = self.accelerator.is_main_process or not self.options.get("main_saves")
        if step in self.options.get("saves", ()) and saves:
            self.accelerator.save_state(str(self.folder / str(step)))
        if step in self.options.get("validates", ()):
            self.validate()
        return step in (self.options.get("stop"), self.epochs * self.per_epoch)

    def validate(self):
        self.model.eval()
        for batch in self.held_out:
            with torch.no_grad():
                self.model(batch["x"])
        self.model.train()

    @property
    def weights(self):
        return torch.cat([weight.detach().flatten().cpu() for weight in self.model.parameters()]).tolist()


def begins_again(job, step=0):
    """As most of diffusers' scripts."""
    first_epoch, _ = job.load(step)
    for _epoch in range(first_epoch, job.epochs):
        for index, batch in enumerate(tqdm(job.loader, disable=True)):
            if index > 100:
                print(f"batch {index}")
            if job.train_on(batch) and job.after(step := step + 1):
                return
        job.validate()


def continues(job, step=0):
    first_epoch, done = job.load(step)
    for epoch in range(first_epoch, job.epochs):
        for index, batch in enumerate(job.loader):
            batch = {"row": batch.pop("row"), "x": batch["x"].mul_(2)}
            if epoch == first_epoch and index < done + job.options.get("overshoots", 0):
                continue
            if job.train_on(batch) and job.after(step := step + 1):
                return
        job.validate()


def skips_first_batches(job, step=0):
    """As transformers' `no_trainer` scripts."""
    first_epoch, done = job.load(step)
    for epoch in range(first_epoch, job.epochs):
        loader = job.loader
        if step and epoch == first_epoch:
            loader = job.accelerator.skip_first_batches(loader, done + job.options.get("overshoots", 0))
        for batch in loader:
            if job.train_on(batch) and job.after(step := step + 1):
                return
        job.validate()


def passes_over_epochs(job, step=0):
    first_epoch, done = job.load(step)
    to_skip = first_epoch * job.batches + done
    for _epoch in range(job.epochs):
        for batch in job.loader:
            if to_skip > 0:
                to_skip -= 1
                continue
            if job.train_on(batch) and job.after(step := step + 1):
                return


def cycles(job, step=0):
    def endless():
        while True:
            yield from job.loader

    job.load(step)
    batches, state = endless(), {"step": step}
    del step
    while True:
        if job.train_on(next(batches)):
            state["step"] += 1
            if job.after(state["step"]):
                return


def calls_next(job, done=0):
    job.load(done)
    batches = iter(job.loader)
    for step in range(done, job.epochs * job.per_epoch):
        has_updated = False
        while not has_updated:
            try:
                batch = next(batches)
            except StopIteration:
                batches = iter(job.loader)
                batch = next(batches)
            has_updated = job.train_on(batch)
        job.after(step + 1)


def seeds_each_epoch(job, step=0):
    """It is right on stock between two epochs."""
    first_epoch, _ = job.load(step)
    for epoch in range(first_epoch, job.epochs):
        set_seed(100 + epoch)
        job.loader.set_epoch(7 * epoch + 1)
        if job.loader.generator:
            job.loader.generator.manual_seed(200 + epoch)
        for batch in job.loader:
            if job.train_on(batch) and job.after(step := step + 1):
                return


def reads_the_data_first(job, step=0):
    first_epoch, _ = job.load(step)
    with torch.random.fork_rng():
        job.counted = sorted(row for batch in job.loader for row in batch["row"].tolist())
    for _epoch in range(first_epoch, job.epochs):
        for batch in job.loader:
            if job.train_on(batch) and job.after(step := step + 1):
                return


def ends_epochs_early(job, step=0):
    first_epoch = step // 2
    job.load(step)
    for _epoch in range(first_epoch, job.epochs):
        for batch in job.loader:
            if job.train_on(batch):
                job.after(step := step + 1)
                if step % 2 == 0:
                    break


# Those whose loader must stay where they have it.


def starts_warm(job, loaded=0):
    job.load(loaded)
    step = 0
    for _epoch in range(job.epochs):
        for batch in job.loader:
            if job.train_on(batch) and job.after(step := step + 1):
                return


def goes_to_the_next_epoch(job, step=0):
    first_epoch, done = job.load(step)
    for _epoch in range(first_epoch + bool(done), job.epochs):
        for batch in job.loader:
            if job.train_on(batch) and job.after(step := step + 1):
                return


def looks_up_by_index(job, step=0):
    first_epoch, _ = job.load(step)
    args, cached = argparse.Namespace(cache=job.options.get("cache", True)), torch.arange(11)
    for _epoch in range(first_epoch, job.epochs):
        bar = tqdm(enumerate(job.loader), disable=True)
        for index, batch in bar:
            if args.cache:
                batch["x"] += cached[index]
            if job.train_on(batch) and job.after(step := step + 1):
                return


def looks_up_by_count(job, step=0):
    first_epoch, _ = job.load(step)
    cached = torch.arange(11)
    for _epoch in range(first_epoch, job.epochs):
        count = 0
        for batch in job.loader:
            batch["x"] += cached[count]
            count += 1  # noqa: SIM113
            if job.train_on(batch) and job.after(step := step + 1):
                return


def counts_steps_by_index(job, step=0):
    first_epoch, _ = job.load(step)
    for _epoch in range(first_epoch, job.epochs):
        for index, batch in enumerate(job.loader):
            job.train_on(batch)
            if (index + 1) % 2 > 0 and not job.loader.end_of_dataloader:
                continue
            if job.after(step := step + 1):
                return


def zips(job, step=0):
    first_epoch, _ = job.load(step)
    for _epoch in range(first_epoch, job.epochs):
        for batch, shift in zip(job.loader, range(12), strict=False):
            if job.train_on(batch | {"x": batch["x"] + shift}) and job.after(step := step + 1):
                return


def takes_from_another_iterator(job, step=0):
    first_epoch, _ = job.load(step)
    for _epoch in range(first_epoch, job.epochs):
        shifts = itertools.count()
        for batch in job.loader:
            if job.train_on(batch | {"x": batch["x"] + next(shifts)}) and job.after(step := step + 1):
                return


def caches_its_first_epoch(job, step=0):
    job.load(step)
    for batch in itertools.cycle(job.loader):
        if job.train_on(batch) and job.after(step := step + 1):
            return


def fetches_whole_steps(job, step=0):
    first_epoch, _ = job.load(step)
    for _epoch in range(first_epoch, job.epochs):
        waiting = []
        for batch in job.loader:
            waiting.append(batch)
            if len(waiting) < job.accumulate and not job.loader.end_of_dataloader:
                continue
            while waiting:
                job.train_on(waiting.pop(0))
            if job.after(step := step + 1):
                return


def trains_from_two_loaders(job, step=0):
    first_epoch, _ = job.load(step)
    for _epoch in range(first_epoch, job.epochs):
        for loader in (job.held_out, job.loader):
            for batch in loader:
                if job.train_on(batch) and job.after(step := step + 1):
                    return
