"""A real Trainer for a million steps, with the record, Prometheus and OTLP on. Then the report of its record."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import tests.support.quiet  # noqa: F401

# isort: split
import psutil

from benchmarks.collector import collector_process
from benchmarks.contenders import CONTENDERS
from benchmarks.reporting import timed_report
from tests.support import toys


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps, model = parser.parse_args().steps, toys.Toy()
    clocks, gauge = [(time.thread_time(), 0.0)], [0.0]

    def begin(*_):
        gauge[0] -= time.thread_time()

    def end(*_):
        gauge[0] += time.thread_time()

    def after(step, control):
        model.seen.clear()
        if step % (steps // 100) == 0:
            clocks.append((time.thread_time(), gauge[0]))
        if step in (steps // 100, steps // 10, steps):
            # Against the time of one layer, since a machine's speed drifts over half an hour.
            recent = list(zip(clocks[-6:], clocks[-6:][1:], strict=False))
            cost = statistics.median((b[0] - a[0]) / (b[1] - a[1]) for a, b in recent)
            size = sum(file.stat().st_size for file in Path(folder).rglob("*.jsonl"))
            summary, seconds, megabytes = timed_report(folder)
            rss = psutil.Process().memory_info().rss / 1e6
            figures = f"{rss:.1f} | {cost:.1f} | {size / summary['steps']:.0f} | {seconds:.1f} s, {megabytes:.0f} MB"
            print(f"| {step:,} | {figures} |", flush=True)

    model.hidden.register_forward_pre_hook(begin)
    model.hidden.register_forward_hook(end)
    print("| Steps | RSS, MB | A step, in layers | Record, bytes a step | Report |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, collector_process():
        os.environ["OBSERVATORY_DIR"] = folder
        options = CONTENDERS["Observatory"]()() | {"max_steps": steps, "logging_strategy": "no"}
        toys.trained(model, toys.rows(20_000), toys.AfterStep(after), **options)
        print(toys.report()["verdict"], toys.report()["dropped_events"], "events were dropped.")


if __name__ == "__main__":
    main()
