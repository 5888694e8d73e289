"""Fails every allocation of the first and of the second step in turn, on the simulated device."""

import argparse
import collections
import functools
import itertools
import sys

import benchmarks.simulated  # noqa: F401
from tests.support.short_of_memory import LOOPS
from tests.support.sweep import MODELS, RECOVERABLE, SETUPS, sweep, sweep_loop


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="to fail only each such allocation")
    parser.add_argument("--replay", action="store_true", help="Trainer's replay, which serves an unforeseen error")
    given, total = parser.parse_args(), collections.Counter()
    if given.replay:
        sweeps = {setup: functools.partial(sweep, setup, disable="retry-operator") for setup in SETUPS}
    else:
        sweeps = {job: functools.partial(sweep_loop, *job) for job in itertools.product(LOOPS, MODELS)}
    for names, of_step in sweeps.items():
        outcomes = of_step(1, given.every) + of_step(2, given.every)
        print(*names, outcomes.total(), dict(outcomes), flush=True)
        total += outcomes
    print("all", total.total(), dict(total))
    sys.exit(any(total[outcome] for outcome in ("wrong", *RECOVERABLE)))


if __name__ == "__main__":
    main()
