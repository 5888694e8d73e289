"""Fails each allocation of a step in turn, and sees what becomes of the run."""

import collections
import itertools
import traceback

import torch
from transformers import TrainerCallback

from tests.support import simdev, toys
from tests.support.short_of_memory import LOOPS

MODELS = {
    "decoder": (lambda: toys.llama(1, 16, dropout=0.1), toys.text(8, 8)),
    "encoder": (lambda: toys.bert(dropout=0.1), toys.classified(8)),
    "batchnorm": (lambda: toys.Normed(2, 4), toys.pictures(8, 4)),
}
SETUPS = list(itertools.product(MODELS, ("adamw_torch_fused", "adamw_torch"), ("fp32", "bf16")))
# An allocation that fails inside one of these must not end the run.
RECOVERABLE = ("training_step", "clip_grad_norm_", "get_batch_samples")


class _AtStep(TrainerCallback):
    def __init__(self, step, before, after=None):
        self.step, self.before, self.after = step, before, after

    def on_epoch_begin(self, args, state, control, **kwargs):
        if self.step == 1:
            self.before()

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step - 1:
            self.before()
        elif state.global_step == self.step:
            self.after()


def _train(setup, *callbacks, ours):
    name, optimizer, precision = setup
    model, data = MODELS[name]
    simdev.reset()
    options = {"accumulate": 2, "max_steps": 2, "optim": optimizer, "bf16": precision == "bf16"}
    return toys.weights(toys.trained(model(), data, *callbacks, ours={"summary": False} | ours, **options))


def sweep(setup, step, every=1, first=1, **settings):
    """Under Trainer."""
    return _sweep(lambda before, after: _train(setup, _AtStep(step, before, after), ours=settings), every, first)


def sweep_loop(loop, name, step, every=1, first=1):
    """With an unfused AdamW and clipping. The first step begins with the model's first call."""

    def train(before, after):
        make, data = MODELS[name]
        model, once = make(), [before] * (step == 1)
        model.register_forward_pre_hook(lambda *_: once.pop()() if once else None)
        simdev.reset()
        return LOOPS[loop](model, data[:4], 2, {}, lambda done: {step - 1: before, step: after}.get(done, int)())

    return _sweep(train, every, first)


def _sweep(train, every, first):
    """Counts "exact", "wrong", and for each run that ended in the error, the place where it did."""
    counts, outcomes = [], collections.Counter()
    # Without a fault. Stock would not do, since it has faults of its own, such as BERT's inflated gradient.
    right = train(*[lambda: counts.append(simdev.allocations())] * 2)
    for nth in range(first, counts[1] - counts[0] + 1, every):
        try:
            got = train(lambda nth=nth: simdev.fail_allocation(nth), lambda: simdev.fail_allocation(0))
            outcomes["exact" if toys.distance(got, right) == 0 else "wrong"] += 1
        except torch.OutOfMemoryError as error:
            outcomes[_place(error)] += 1
    return outcomes


def _place(error):
    names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    return next((name for name in RECOVERABLE if name in names), "optimizer" if "step" in names else "loop")
