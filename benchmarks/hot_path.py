"""A microbenchmark of the step's hot path: the CPU time that a monitor adds on the training thread."""

import argparse
import logging
import os
import statistics
import tempfile
import time

import tests.support.quiet  # noqa: F401

# isort: split
import torch

from benchmarks.collector import collector_process
from benchmarks.contenders import CONTENDERS
from benchmarks.paired import rounds, shown
from benchmarks.turns import in_turns
from tests.support import toys

TURN, WARM_UP = 16, 8  # steps, and turns


def deep(layers, normed=False):
    model = toys.Toy()
    kind = (lambda: torch.nn.BatchNorm1d(4)) if normed else (lambda: torch.nn.Linear(4, 4))
    model.dropout = torch.nn.Sequential(*(kind() for _ in range(layers)))
    return model


JOBS = {
    "near-empty model": (toys.Toy, {}),
    "32 more layers": (lambda: deep(32), {}),
    "32 more layers, clipping off": (lambda: deep(32), {"max_grad_norm": 0.0}),
    "32 BatchNorm layers": (lambda: deep(32, normed=True), {}),
}


def prepare(contender, job, turns):
    logging.getLogger("observatory").setLevel(logging.ERROR)  # the first layers of so deep a toy rightly get a warning
    (build, options), monitored = JOBS[job], CONTENDERS[contender]()
    data = toys.rows(2 * TURN * (WARM_UP + turns) + 2)

    def measure():
        pairs = in_turns(build, data, monitored(), TURN, time.thread_time, **options)
        return [(1e6 * bare, 1e6 * own) for bare, own in pairs[WARM_UP:]]

    return measure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    given = parser.parse_args()
    print("| Job | Bare step, µs | Observatory adds, µs | TraceML adds, µs | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as os.environ["OBSERVATORY_DIR"], collector_process():
        for job in given.jobs:
            results = rounds(prepare, {name: (name, job, 50) for name in ("Observatory", "TraceML")}, given.rounds)
            ours, theirs = ([own - bare for pairs in measured for bare, own in pairs] for measured in results.values())
            bare = statistics.median(bare for pairs in results["Observatory"] for bare, _ in pairs)
            ratio = statistics.median(ours) / statistics.median(theirs)
            print(f"| {job} | {bare:.0f} | {shown(ours, '.0f')} | {shown(theirs, '.0f')} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
