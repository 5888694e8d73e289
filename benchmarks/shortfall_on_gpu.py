"""The time of a step on a CUDA device that is too small, against its targets. It fails if one is missed.

At 90% of stock's peak a step is to take at most 1.1 times as long, and at 60% less than with gradient checkpointing.
"""

import itertools
import os
import statistics
import sys
import tempfile
import time

import tests.support.quiet  # noqa: F401

# isort: split
import torch

from tests.gpu.sizes import limit
from tests.support import toys
from tests.support.short_of_memory import Denoiser, in_trainer

STEPS, TIMED = 80, 40  # the last ones, when the plan has chosen between offloading and recomputing
JOBS = {
    "Llama": (lambda: toys.llama(16, 1024, 0.1), lambda rows: toys.text(rows, 1024), 8),
    "UNet": (lambda: Denoiser((128, 256)), lambda rows: toys.pictures(rows, 64), 64),
    "Large vocabulary": (lambda: toys.llama(8, 1024, 0.1, vocab=128_000), lambda rows: toys.text(rows, 1024), 4),
}


def step_seconds(job, capacity, ours=False, **options):
    def note(step):
        torch.cuda.synchronize()
        times.append(time.perf_counter())

    (model, rows, batch), times = JOBS[job], []
    limit(capacity)
    in_trainer(model(), rows(batch) * STEPS, batch, ours, note, use_cpu=False, bf16=True, learning_rate=1e-5, **options)
    return statistics.median(after - before for before, after in itertools.pairwise(times[-TIMED:]))


def main():
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA device.")
    print("| Job | Stock's step | At 90% | At 60% | With gradient checkpointing | Targets |\n" + "|---" * 6 + "|")
    missed = False
    with tempfile.TemporaryDirectory() as os.environ["OBSERVATORY_DIR"]:
        for job in JOBS:
            stock, peak = step_seconds(job, None), torch.cuda.max_memory_allocated()
            near, far = (step_seconds(job, share * peak, {"exact": True}) / stock for share in (0.9, 0.6))
            checkpointed = step_seconds(job, None, gradient_checkpointing=True) / stock
            missed |= (is_missed := near > 1.1 or far >= checkpointed)
            figures = f"{1000 * stock:.0f} ms | {near:.2f} | {far:.2f} | {checkpointed:.2f}"
            print(f"| {job} | {figures} | {'missed' if is_missed else 'met'} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
