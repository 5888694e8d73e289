"""The wall time that Observatory adds to a Llama's step of 50 ms, in each loop. Stock's runs and ours take turns."""

import copy
import functools
import statistics
import time

import torch

from benchmarks.gpu_check.results import MET, MISSED, REHEARSED
from benchmarks.gpu_check.waits import LOOPS
from benchmarks.gpu_check.watched import watched
from tests.gpu.sizes import DEVICE, SIMULATED, gpu, size
from tests.support import toys

STEP, TARGET = 0.05, 0.01
PAIRS, TIMED, LENGTH = size(4, 2), size(30, 2), size(512, 8)
WARM_UP, OUR_WARM_UP = size(8, 1), size(68, 2)  # our first 64 steps are all sampled


@functools.cache
def _model():
    model = toys.llama(size(8, 1), size(1024, 16))
    model.config._attn_implementation = "sdpa"
    return model.to(DEVICE, torch.bfloat16)


def _step_seconds(loop, batch, ours, steps=TIMED):
    """A mean, so that the sampled steps count. The host may run ahead between the two readings."""

    def note(step):
        if step in (first, first + steps):
            gpu.synchronize()
            times.append(time.perf_counter())

    first, times = WARM_UP if ours is False else OUR_WARM_UP, []
    optimizer = functools.partial(torch.optim.AdamW, lr=1e-5, fused=True)
    with watched(ours, first + steps):
        LOOPS[loop](copy.deepcopy(_model()), toys.text(batch * (first + steps), LENGTH), batch, ours, note, optimizer)
    return (times[1] - times[0]) / steps


def rows_for_a_step(seconds_of, most):
    """The time grows with the rows only once the device is slower than the host, so this doubles them first."""
    rows = 1
    while (seconds := seconds_of(rows)) < STEP and rows < most:
        rows *= 2
    return max(1, min(most, round(rows * STEP / seconds)))


def _cost(loop):
    batch = rows_for_a_step(lambda rows: _step_seconds(loop, rows, False, size(5, 1)), size(256, 2))
    stock, shares = [], []
    for pair in range(PAIRS):
        order = (False, True) if pair % 2 else (True, False)
        seconds = {is_ours: _step_seconds(loop, batch, {} if is_ours else False) for is_ours in order}
        stock.append(seconds[False])
        shares.append((seconds[True] - seconds[False]) / STEP)
    share = statistics.median(shares)
    figures = f"{share:.2%} of 50 ms ({min(shares):.2%} to {max(shares):.2%} in {PAIRS} pairs)"
    figures += f"; stock's step took {1000 * statistics.median(stock):.1f} ms, with {batch} rows"
    return (REHEARSED, "") if SIMULATED else (MET if share < TARGET else MISSED, figures)


def targets():
    loops = ("Trainer", "Accelerate", "torch")
    return {f"{loop}: under 1% of a 50 ms step": functools.partial(_cost, loop) for loop in loops}
