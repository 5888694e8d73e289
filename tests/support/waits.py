"""Counts the device waits of steady steps, on the simulated device or on a CUDA device."""

import functools
import warnings
from fractions import Fraction

import torch

from tests.support import toys

FIRST, LAST = 4, 10  # the steps after the first of these, up to the second, are counted
FUSED = {
    "fused AdamW": functools.partial(torch.optim.AdamW, lr=0.01, fused=True),
    "fused Adam": functools.partial(torch.optim.Adam, lr=0.01, amsgrad=True, weight_decay=0.1, fused=True),
    "fused SGD": functools.partial(torch.optim.SGD, lr=0.01, weight_decay=0.1, fused=True),
    "fused SGD with momentum": functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9, dampening=0.5, fused=True),
    "fused Adagrad": functools.partial(torch.optim.Adagrad, lr=0.01, lr_decay=0.1, fused=True),
}
OPTIMIZERS = FUSED | {"AdamW": functools.partial(torch.optim.AdamW, lr=0.01)}
_ROWS = [row | {"attention_mask": torch.tensor([1] * 15 + [0])} for row in toys.text(2 * (LAST + 1), 16)]


def is_supported(optimizer, device):
    """Not every torch has each fused kernel for each device."""
    weight = torch.zeros(1, device=device, requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    try:
        OPTIMIZERS[optimizer]([weight]).step()
    except RuntimeError:
        return False
    return True


class Waits(warnings.catch_warnings):
    """On CUDA it counts what torch's debug mode warns of, which leaves out the waits for an event."""

    def __init__(self):
        super().__init__(record=True)
        self._counts = {}

    def __enter__(self):
        self._caught = super().__enter__()
        warnings.simplefilter("always")
        return self

    def after_step(self, step):
        if hasattr(torch, "npu"):
            self._counts[step] = torch.ops.simdev.waits()
        else:
            self._counts[step] = sum("called a synchronizing" in str(warning.message) for warning in self._caught)
            torch.cuda.set_sync_debug_mode("warn" if FIRST <= step < LAST else "default")

    def a_step(self):
        return Fraction(self._counts[LAST] - self._counts[FIRST], LAST - FIRST)


def waits_a_step(loop, optimizer, ours):
    """Also returns the weights. `loop` is one of `short_of_memory.LOOPS`."""
    with Waits() as counted:
        weights = loop(toys.llama(1, 16), _ROWS, 2, ours, counted.after_step, OPTIMIZERS[optimizer])
    return counted.a_step(), weights
