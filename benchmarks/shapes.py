"""Holds the real Trainer, stock and corrected, against a plain PyTorch loop over random shapes and resume points."""

import argparse
import collections
import logging
import os
import sys
import tempfile

import tests.support.quiet  # noqa: F401

# isort: split
import transformers

from tests.support.reference import Job


def faults(job, ours):
    try:
        return job.faults(ours)
    except Exception as error:
        return {type(error).__name__}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=500)
    shapes = parser.parse_args().shapes
    logging.disable(logging.WARNING)
    counts = {"stock": collections.Counter(), "observatory": collections.Counter()}
    with tempfile.TemporaryDirectory() as os.environ["OBSERVATORY_DIR"]:
        for job in map(Job.random, range(shapes)):
            for name, ours in (("stock", False), ("observatory", {"summary": False})):
                found = faults(job, ours)
                counts[name].update(found | {"any"} if found else ())
                if found and ours:
                    print(job, found)
    for name, count in counts.items():
        print(f"transformers {transformers.__version__}, {name}: {count.pop('any', 0)} of {shapes} wrong", dict(count))
    sys.exit(bool(counts["observatory"]))


if __name__ == "__main__":
    main()
