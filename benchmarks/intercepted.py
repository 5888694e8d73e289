"""Every architecture that can be made tiny, on the simulated device: does operator retry change a healthy run?"""

import argparse
import collections
import sys
import tempfile
import warnings

import benchmarks.simulated  # noqa: F401

# isort: split
import torch

import tests.support.quiet
from benchmarks.architectures import HEADS, Job, names_of
from observatory.compat import dispatch
from tests.support.toys import distance


def outcome_of(job):
    """Two steps, the second with AdamW's state. Without accumulation, so that there is nothing to correct."""
    plan, seen = {"accumulate": 1, "optim": "adamw_torch", "max_steps": 2, "max_grad_norm": 1.0}, set()

    def trained(ours):
        model = job.model()
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.1
        model.register_forward_hook(lambda *_: seen.add((ours, dispatch.is_intercepting())))
        return job.train(model, ours, **plan)

    try:
        if not job.is_small():
            return "left out"
        stock = trained(False)
    except Exception:
        return "left out"
    if distance(stock, trained(True)):
        return "left out" if distance(stock, trained(False)) else "differs"
    return "same" if seen == {(False, False), (True, True)} else "not intercepted"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=list(HEADS))
    parser.add_argument("--every", type=int, default=1, metavar="N", help="try only each Nth architecture")
    given, total = parser.parse_args(), collections.Counter()
    warnings.simplefilter("ignore")
    for head in given.heads:
        counts = collections.Counter()
        for name in names_of(head)[:: given.every]:
            if name.startswith("llama4"):  # its backward pass through complex numbers crashes the simulated device
                continue
            with tempfile.TemporaryDirectory() as folder:
                counts[outcome := outcome_of(Job(head, name, folder))] += 1
            tests.support.quiet.freeze_new_modules()
            if outcome not in ("same", "left out"):
                print(f"{head} {name}: {outcome}", flush=True)
        print(head, dict(counts), flush=True)
        total += counts
    print("all", dict(total))
    sys.exit(total["differs"] or total["not intercepted"] or not total["same"])


if __name__ == "__main__":
    main()
