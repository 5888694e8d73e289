"""Fails every allocation of the first and of the second step in turn, on the simulated device."""

import collections
import sys

import benchmarks.simulated  # noqa: F401
from tests.support.sweep import RECOVERABLE, SETUPS, sweep


def main():
    total = collections.Counter()
    for setup in SETUPS:
        outcomes = sweep(setup, 1) + sweep(setup, 2)
        print(*setup, outcomes.total(), dict(outcomes), flush=True)
        total += outcomes
    print("all", total.total(), dict(total))
    sys.exit(any(total[outcome] for outcome in ("wrong", *RECOVERABLE)))


if __name__ == "__main__":
    main()
