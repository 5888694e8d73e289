"""Fails each allocation of a step in turn, and sees what becomes of the run."""

import collections
import itertools
import traceback

import torch
from transformers import TrainerCallback

from tests.support import simdev, toys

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


def _train(setup, *callbacks, ours=True):
    name, optimizer, precision = setup
    model, data = MODELS[name]
    simdev.reset()
    options = {"accumulate": 2, "max_steps": 2, "optim": optimizer, "bf16": precision == "bf16"}
    return toys.weights(toys.trained(model(), data, *callbacks, ours=ours and {"summary": False}, **options))


def sweep(setup, step, every=1, first=1):
    """Counts "exact", "wrong", and for each run that ended in the error, the place where it did."""
    counts, outcomes = [], collections.Counter()
    # Without a fault. Stock would not do, since it has faults of its own, such as BERT's inflated gradient.
    right = _train(setup, _AtStep(step, *[lambda: counts.append(simdev.allocations())] * 2))
    for nth in range(first, counts[1] - counts[0] + 1, every):
        arm = _AtStep(step, lambda nth=nth: simdev.fail_allocation(nth), lambda: simdev.fail_allocation(0))
        try:
            outcomes["exact" if toys.distance(_train(setup, arm), right) == 0 else "wrong"] += 1
        except torch.OutOfMemoryError as error:
            outcomes[_place(error)] += 1
    return outcomes


def _place(error):
    names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    return next((name for name in RECOVERABLE if name in names), "optimizer" if "step" in names else "loop")
