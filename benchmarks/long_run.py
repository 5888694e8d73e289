"""A real Trainer for a million steps, with the record, Prometheus and OTLP on. Then the report of its record."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import tests.support.quiet  # noqa: F401

# isort: split
import psutil

from benchmarks.collector import collector_process
from benchmarks.contenders import CONTENDERS
from benchmarks.paired import shown
from benchmarks.reporting import timed_report
from benchmarks.turns import Side, train_in_turns
from tests.support import toys

TURN, BARE_TURN, RECENT_TURNS = 500, 50, 100
LEAST_STEPS = 30 * TURN


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps, model = parser.parse_args().steps, toys.Toy()
    if steps < LEAST_STEPS:
        parser.error(f"--steps must be {LEAST_STEPS} or more, so that the first tenth has turns to compare")

    def after(step, control):
        model.seen.clear()
        if step in (steps // 10, steps // 2, steps):
            # Against a bare Trainer's turns, since a machine's speed drifts over a quarter of an hour.
            turns = list(zip(bare.seconds, own.seconds, strict=False))[1:][-RECENT_TURNS:]
            cost = shown([monitored / plain for plain, monitored in turns], ".2f")
            size = sum(file.stat().st_size for file in Path(folder).rglob("*.jsonl"))
            summary, seconds, megabytes = timed_report(folder)
            rss = psutil.Process().memory_info().rss / 1e6
            figures = f"{rss:.1f} | {cost} | {size / summary['steps']:.0f} | {seconds:.1f} s, {megabytes:.0f} MB"
            print(f"| {step:,} | {figures} |", flush=True)

    print("| Steps | RSS, MB | A step, in bare steps | Record, bytes a step | Report |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, collector_process():
        os.environ["OBSERVATORY_DIR"] = folder
        monitored = CONTENDERS["Observatory"]()() | {"callbacks": [toys.AfterStep(after)]}
        own = Side(TURN, time.thread_time, max_steps=steps, logging_strategy="no", **monitored)
        bare = Side(BARE_TURN, time.thread_time, max_steps=steps // TURN * BARE_TURN, logging_strategy="no", ours=False)
        train_in_turns(model, toys.rows(20_000), [bare, own])
        print(toys.report()["verdict"], toys.report()["dropped_events"], "events were dropped.")


if __name__ == "__main__":
    main()
