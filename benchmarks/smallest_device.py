"""Three jobs on simulated devices: what a shortfall costs, and how small a device stays bit-exact."""

import argparse
import contextlib
import functools

from benchmarks.simulated import simdev

# isort: split
import torch

from tests.support import toys
from tests.support.short_of_memory import Denoiser, in_accelerate, in_trainer

STEPS = 4
JOBS = {  # a model, its rows, and the batch size
    "Llama": (lambda: toys.llama(8, 64, dropout=0.1), functools.partial(toys.text, length=64), 8),
    "UNet": (Denoiser, functools.partial(toys.pictures, side=16), 8),
    "Large vocabulary": (lambda: toys.llama(2, 16, 0.1, vocab=8192), functools.partial(toys.text, length=128), 2),
}
CONTENDERS = {
    "Stock": {},
    "`gradient_checkpointing=True`": {"gradient_checkpointing": True},
    "`save_on_cpu`": {"context": torch.autograd.graph.save_on_cpu},
    "`auto_find_batch_size`": {"auto_find_batch_size": True},
    "Observatory, `exact=True`": {"ours": {"exact": True}},
}


def run(job, capacity, loop=in_trainer, ours=False, context=contextlib.nullcontext, **options):
    """The weights, or None if the job dies."""
    model, rows, batch = JOBS[job]
    simdev.reset(capacity)
    try:
        with context():
            return loop(model(), rows(STEPS * batch), batch, ours, **options)
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "No executable batch size" not in str(error):
            raise
        return None


def roomy(job, loop=in_trainer):
    return run(job, 4 << 30, loop), torch.accelerator.max_memory_allocated()


def is_exact(got, right):
    return got is not None and toys.distance(got, right) == 0


def price(job, loop, share):
    right, peak = roomy(job, loop)
    if (got := run(job, share * peak, loop, {"exact": True})) is None:
        return "dies | |"
    moves = (each for each in toys.report()["transfers"] if each["direction"] == "offload")
    moved = sum(each["bytes"] for each in moves) / STEPS
    remedies = {name for found in toys.report()["findings"] for name in found["evidence"].get("remedies", ())}
    verdict = "yes" if is_exact(got, right) else "no"
    return f"{verdict} | {moved / ((1 - share) * peak):.2f} | {', '.join(sorted(remedies))}"


def smallest(job, options, right, peak, within):
    """As a share of stock's peak."""
    too_small, enough = 0.04, 1.6
    if not is_exact(run(job, enough * peak, **options), right):
        return "never"
    while enough > (1 + within) * too_small:
        middle = (enough * too_small) ** 0.5
        fits = is_exact(run(job, middle * peak, **options), right)
        enough, too_small = (middle, too_small) if fits else (enough, middle)
    return f"{enough:.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--within", type=float, default=0.03, help="how closely the smallest device is sought")
    given = parser.parse_args()
    print("| Job | Loop | Device | Bit-exact | Offloaded a step, of the shortfall | Remedies |\n" + "|---" * 6 + "|")
    for job in given.jobs:
        for name, loop in (("Trainer", in_trainer), ("Accelerate", in_accelerate)):
            for share in (0.9, 0.6):
                print(f"| {job} | {name} | {share:.0%} | {price(job, loop, share)} |", flush=True)
    print(f"\n| Job | Stock's peak | {' | '.join(CONTENDERS)} |\n" + "|---" * (2 + len(CONTENDERS)) + "|")
    for job in given.jobs:
        right, peak = roomy(job)
        sizes = (smallest(job, options, right, peak, given.within) for options in CONTENDERS.values())
        print(f"| {job} | {peak / toys.MIB:.1f} MiB | {' | '.join(sizes)} |", flush=True)


if __name__ == "__main__":
    main()
