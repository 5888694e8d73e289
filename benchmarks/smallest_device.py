"""The smallest simulated device on which one job finishes, with its slowdown and its weight difference there."""

import statistics
import time

from benchmarks.simulated import simdev

# isort: split
import torch

from tests.support import toys

CONTENDERS = {
    "stock": {"ours": False},
    "auto_find_batch_size": {"ours": False, "auto_find_batch_size": True},
    "observatory, exact=True": {"ours": {"exact": True}},
    "observatory": {"ours": True},
}


def run(capacity, options):
    """The weights and the seconds, or None if the job dies. Its memory is mostly activations."""
    simdev.reset(capacity)
    plan = {"batch": 16, "accumulate": 2, "num_train_epochs": 1, "optim": "adamw_torch_fused", "learning_rate": 1e-3}
    try:
        built = toys.trainer(toys.llama(8, 64, dropout=0.1), toys.text(192, 64), **plan | options)
        start = time.perf_counter()
        built.train()
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "No executable batch size" not in str(error):
            raise
        return None
    return toys.weights(built), time.perf_counter() - start


def smallest(options, enough):
    """To within 2%."""
    too_small = enough / 100
    while enough > 1.02 * too_small:
        middle = (enough * too_small) ** 0.5
        enough, too_small = (middle, too_small) if run(middle, options) else (enough, middle)
    return enough


def main():
    right, _ = run(4 << 30, CONTENDERS["stock"])
    roomy = 2 * torch.accelerator.max_memory_allocated()
    sizes = {}
    print("| | Smallest device | Of stock's | Time, of stock's | Largest weight difference |\n|---|---|---|---|---|")
    for name, options in CONTENDERS.items():
        size, pairs = smallest(options, roomy), []
        while len(pairs) < 3:
            if theirs := run(size, options):
                pairs.append((theirs, run(roomy, CONTENDERS["stock"])))
            else:  # so near the edge, a run that has finished once may not again
                size, pairs = 1.02 * size, []
        sizes[name] = size
        slowdown = statistics.median(theirs[1] / stock[1] for theirs, stock in pairs)
        figures = f"{size / toys.MIB:.1f} MiB | {size / sizes['stock']:.1%} | {slowdown:.2f}"
        print(f"| {name} | {figures} | {toys.distance(pairs[0][0][0], right):.1g} |", flush=True)


if __name__ == "__main__":
    main()
