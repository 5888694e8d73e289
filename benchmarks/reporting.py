"""`observatory report` on the generated records of 1,024 ranks, and `list` on 2,000 runs, of 1,000 steps each."""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from observatory.core import record_format
from observatory.core.events import Interval, Plan, RunEnd, RunInfo
from observatory.core.process import this_writer

RANKS, STEPS, STRAGGLER = 1024, 1000, 617
RUNS = 2000
# A child's peak counts its parent's memory at the fork, so a small process starts the report.
_MEASURE = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.executable, sys.argv[1:]), 0)[2].ru_maxrss)"


def timed_report(folder, name="report"):
    """The summary, the seconds, and the peak RSS in MB."""
    command = [sys.executable, "-c", _MEASURE, sys.executable, "-m", "observatory", name, str(folder), "--json"]
    start = time.perf_counter()
    summary, _, kibibytes = subprocess.check_output(command, text=True).rstrip().rpartition("\n")
    return json.loads(summary), time.perf_counter() - start, int(kibibytes) * 1024 / 1e6


def steps(is_slow):
    draw = random.Random(0)
    for step in range(1, STEPS + 1):
        data = 0.25 if is_slow else 0.01 * draw.random()
        seconds = {"data": data, "forward": 0.3, "backward": 0.85 - data, "optimizer": 0.05, "other": 0.002}
        numbers = {"loss": draw.random(), "grad_norm": draw.random(), "learning_rate": 1e-4, "epochs": step / STEPS}
        waited = {"backward": 0.25 - data}
        yield Interval("step", step, 1.2 * step, seconds, 8, 16000, 384, waited=waited, **numbers)


def body(is_slow, length=STEPS):
    events = [Plan(1, length), *itertools.islice(steps(is_slow), length), RunEnd(1.2 * length, "finished")]
    return "".join(record_format.encode(event) + "\n" for event in events)


def sweep(length):
    """Each run has about as many arguments as TrainingArguments."""
    lines, shared = body(False, length), {f"argument_number_{n}": (None, False, 0.5, "text")[n % 4] for n in range(130)}
    with tempfile.TemporaryDirectory() as top:
        for number in range(RUNS):
            arguments = shared | {"learning_rate": 1e-5 * (1 + number % 50), "seed": number // 50}
            info = RunInfo(f"run-{number}", f"run-{number}", "train", time.time(), checks={}, arguments=arguments)
            (folder := Path(top, info.name, "_observatory", info.id)).mkdir(parents=True)
            (folder / "rank-0.jsonl").write_text(f"{record_format.encode_header(info, this_writer(5.0))}\n{lines}")
        for which in ("first", "second"):
            before = sum(os.times()[2:4])
            rows, seconds, megabytes = timed_report(top, "list")
            cost = f"{seconds:.1f} s, {sum(os.times()[2:4]) - before:.1f} s of CPU, {megabytes:.0f} MB"
            print(f"{len(rows)} runs of {length} steps, {which} listing: {cost}")
    sys.exit([row["global_step"] for row in rows] != [length] * RUNS)


def ranks():
    bodies = [body(is_slow) for is_slow in (False, True)]
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(RANKS):
            info = RunInfo("generated", "generated", "train", time.time(), rank, rank % 8, RANKS)
            header = record_format.encode_header(info, this_writer(5.0))
            Path(folder, record_format.file_name(rank)).write_text(f"{header}\n{bodies[rank == STRAGGLER]}")
        size = sum(entry.stat().st_size for entry in os.scandir(folder))
        summary, seconds, megabytes = timed_report(folder)
    print(f"{size / 1e6:.0f} MB of records: {seconds:.1f} s, {megabytes:.0f} MB. {summary['findings'][0]['message']}")
    sys.exit((summary["samples"], summary["findings"][0]["evidence"]["rank"]) != (8 * RANKS * STEPS, STRAGGLER))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--list", type=int, metavar="STEPS", help=f"list runs of so many steps, {STEPS} at most")
    length = parser.parse_args().list
    return sweep(length) if length else ranks()


if __name__ == "__main__":
    main()
