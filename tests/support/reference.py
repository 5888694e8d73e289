"""A plain PyTorch loop, and random shapes on which to hold the real Trainer against it."""

import math
import random
import tempfile
from dataclasses import dataclass

import torch
from transformers import TrainerCallback

from tests.support.toys import SizedStream, Stream, Toy, distance, row, rows, trained

SEED = 42  # Trainer's default


class _Endless(TrainerCallback):
    """On a stream shorter than a window, stock 4.48 goes round for ever without a step."""

    passes = 0

    def on_epoch_end(self, args, state, control, **kwargs):
        self.passes += 1
        control.should_training_stop |= self.passes > 200


@dataclass(frozen=True)
class Job:
    kind: str
    rows: int
    batch: int
    accumulate: int
    drop_last: bool
    epochs: float
    max_steps: int
    warmup: int
    resume_share: float

    @classmethod
    def random(cls, seed):
        draw = random.Random(seed)
        kind, batch = draw.choice(["list", "list", "list", "stream", "sized"]), draw.randint(1, 6)
        by_steps = kind == "stream" or draw.random() < 0.3
        return cls(
            kind,
            draw.randint(batch, 40),
            batch,
            draw.choice([1, 2, 2, 3, 4, 5, 8]),
            kind == "list" and draw.random() < 0.3,
            draw.choice([1, 2, 3, 0.5, 1.5, 2.25]),
            draw.randint(1, 15) if by_steps else -1,
            draw.choice([0, 0, 2]),
            draw.random(),
        )

    def train(self, ours, **options):
        data = {"list": rows, "stream": Stream, "sized": SizedStream}[self.kind](self.rows)
        return trained(
            Toy(),
            data,
            _Endless(),
            ours=ours,
            batch=self.batch,
            accumulate=self.accumulate,
            dataloader_drop_last=self.drop_last,
            num_train_epochs=self.epochs,
            max_steps=self.max_steps,
            warmup_steps=self.warmup,
            optim="sgd",
            learning_rate=0.1,
            max_grad_norm=0,
            **options,
        )

    def windows(self, epoch):
        order = list(range(self.rows))
        if self.kind == "list":
            order = torch.randperm(self.rows, generator=torch.Generator().manual_seed(SEED + epoch)).tolist()
        batches = [order[i : i + self.batch] for i in range(0, self.rows, self.batch)]
        batches = [batch for batch in batches if len(batch) == self.batch or not self.drop_last]
        return [batches[i : i + self.accumulate] for i in range(0, len(batches), self.accumulate)]

    def plain_loop(self):
        model, step, epoch = Toy(), 0, 0
        total = self.max_steps if self.max_steps > 0 else math.ceil(self.epochs * len(self.windows(0)))
        while step < total:
            for window in self.windows(epoch)[: total - step]:
                for batch in window:
                    (
                        model(**torch.utils.data.default_collate([row(i) for i in batch]))["loss"] / len(window)
                    ).backward()
                share = step / self.warmup if step < self.warmup else (total - step) / (total - self.warmup)
                torch.optim.SGD(model.parameters(), lr=0.1 * share).step()
                model.zero_grad()
                step += 1
            epoch += 1
        return model, total

    def faults(self, ours):
        """What is wrong with a whole run, and with one resumed from a checkpoint of it."""
        right, total = self.plain_loop()
        stop = max(1, round(self.resume_share * total))
        with tempfile.TemporaryDirectory() as out:
            whole = self.train(ours, out=out, save_steps=stop)
            faults = set()
            if (whole.state.global_step, whole.model.seen) != (total, right.seen):
                faults.add("count")
            if distance(whole, right) > 1e-5:
                faults.add("weights")
            if whole.state.global_step >= stop:
                resumed = self.train(ours, out=f"{out}/resumed", resume=f"{out}/checkpoint-{stop}")
                if resumed.state.global_step != whole.state.global_step or distance(resumed, whole) != 0:
                    faults.add("resume")
        return faults
