"""A microbenchmark of the step's hot path: the CPU time that a monitor adds, on the training thread and in all.

Each contender trains in a process of its own, since some patch torch for the whole process. They take turns every few
steps, so that all meet the same noise. Then each runs alone for a while, to show what its other threads take.
"""

import argparse
import functools
import logging
import os
import statistics
import tempfile
import time

import tests.support.quiet  # noqa: F401

# isort: split
import torch
from greenlet import getcurrent, greenlet

from benchmarks.collector import collector_process
from benchmarks.contenders import CONTENDERS
from benchmarks.paired import rounds, shown
from tests.support import toys

TURN, WARM_UP = 50, 150  # steps
MOST_OTHER_TURNS = 500
CATCHING_UP, ALONE = 1.0, 5.0  # seconds
NAMES = {"bare": "bare", "bare again": "bare", "Observatory": "Observatory", "TraceML": "TraceML"}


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


def prepare(contender, job, turns, on_gpu):
    logging.getLogger("observatory").setLevel(logging.ERROR)  # the first layers of so deep a toy rightly get a warning
    (build, options), chosen, main = JOBS[job], CONTENDERS[contender]()(), getcurrent()
    pause = toys.AfterStep(lambda step, _: step >= WARM_UP and step % TURN == 0 and main.switch())
    data, callbacks = toys.rows(2 * TURN) * (turns + MOST_OTHER_TURNS), chosen.pop("callbacks", ())
    training = greenlet(toys.trainer(build(), data, pause, *callbacks, use_cpu=not on_gpu, **options | chosen).train)
    training.switch()

    def cost(clock, seconds=0.0):
        """µs a step, over one turn or as many as fill the time."""
        start, deadline, steps = clock(), time.monotonic() + seconds, 0
        while not steps or time.monotonic() < deadline:
            training.switch()
            steps += TURN
        return 1e6 * (clock() - start) / steps

    def measurements():
        for _ in range(turns + 1):
            yield cost(time.thread_time)
        cost(other_threads_time, CATCHING_UP)
        yield cost(other_threads_time, ALONE)

    return functools.partial(next, measurements())


def other_threads_time():
    return time.process_time() - time.thread_time()


def on_the_thread(own, bare):
    return statistics.median(a - b for a, b in zip(own[:-1], bare[:-1], strict=True))


def in_the_process(own, bare):
    return on_the_thread(own, bare) + own[-1] - bare[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8, help="each with new processes")
    parser.add_argument("--turns", type=int, default=40)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--gpu", action="store_true")
    given = parser.parse_args()
    start_method = "spawn" if given.gpu else "fork"  # CUDA does not survive a fork
    print("| Job | In the | Bare, µs | Bare again | Observatory adds | TraceML adds | Ratio |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as os.environ["OBSERVATORY_DIR"], collector_process():
        for job in given.jobs:
            jobs = {name: (contender, job, given.turns, given.gpu) for name, contender in NAMES.items()}
            launches = [rounds(prepare, jobs, given.turns + 1, start_method) for _ in range(given.rounds)]
            bare = statistics.median(turn for launch in launches for turn in launch["bare"][:-1])
            for scope, adds in (("thread", on_the_thread), ("process", in_the_process)):
                added = {name: [adds(each[name], each["bare"]) for each in launches] for name in list(NAMES)[1:]}
                ratios = [ours / theirs for ours, theirs in zip(added["Observatory"], added["TraceML"], strict=True)]
                cells = " | ".join(shown(medians, ".0f") for medians in added.values())
                print(f"| {job} | {scope} | {bare:.0f} | {cells} | {shown(ratios, '.2f')} |", flush=True)


if __name__ == "__main__":
    main()
