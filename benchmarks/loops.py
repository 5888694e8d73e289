"""The CPU time that Observatory adds to a step of each kind of loop, on the training thread.

The method is that of `hot_path`: each contender has a process of its own, and they take turns every few steps.
"""

import argparse
import functools
import os
import statistics
import tempfile
import time

import tests.support.quiet  # noqa: F401

# isort: split
import torch
from greenlet import getcurrent, greenlet

import observatory
from benchmarks.hot_path import TURN, WARM_UP
from benchmarks.paired import rounds, shown
from tests.support import scripts, toys


def with_trainer(data, after_step):
    toys.trained(toys.Toy(), data, toys.AfterStep(after_step), ours=False, use_cpu=True)


def with_accelerate(data, after_step):
    scripts.accelerate_loop(toys.Toy(), data, after_step=after_step, cpu=True)


def with_torch(data, after_step):
    scripts.torch_loop(toys.Toy(), data, after_step=after_step, clip=torch.nn.utils.clip_grad_norm_)


LOOPS = {"Trainer": with_trainer, "Accelerate": with_accelerate, "torch": with_torch}


def prepare(loop, is_watched, turns):
    if is_watched:
        observatory.install(summary=False, stall_after=600)
    main = getcurrent()
    data = toys.rows(2 * TURN) * (turns + WARM_UP)
    training = greenlet(LOOPS[loop])
    training.switch(data, lambda step, *_: step >= WARM_UP and step % TURN == 0 and main.switch())

    def cost():
        start = time.thread_time()
        training.switch()
        return 1e6 * (time.thread_time() - start) / TURN

    return cost


def added(launch, loop):
    return statistics.median(a - b for a, b in zip(launch[loop, True], launch[loop, False], strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6, help="each with new processes")
    parser.add_argument("--turns", type=int, default=30)
    given = parser.parse_args()
    jobs = {(loop, is_watched): (loop, is_watched, given.turns) for loop in LOOPS for is_watched in (False, True)}
    with tempfile.TemporaryDirectory() as os.environ["OBSERVATORY_DIR"]:
        launches = [rounds(prepare, jobs, given.turns, "fork") for _ in range(given.rounds)]
    print("| Loop | Bare, µs | Observatory adds | Of what it adds to Trainer |\n" + "|---" * 4 + "|")
    for loop in LOOPS:
        bare = statistics.median(turn for launch in launches for turn in launch[loop, False])
        own = list(map(functools.partial(added, loop=loop), launches))
        ratios = [each / added(launch, "Trainer") for each, launch in zip(own, launches, strict=True)]
        print(f"| {loop} | {bare:.0f} | {shown(own, '.0f')} | {shown(ratios, '.2f')} |")


if __name__ == "__main__":
    main()
