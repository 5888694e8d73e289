"""Time and memory of `observatory report` on the generated records of 1,024 ranks of 1,000 steps each."""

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
# A child's peak counts its parent's memory at the fork, so a small process starts the report.
_MEASURE = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.executable, sys.argv[1:]), 0)[2].ru_maxrss)"


def timed_report(folder):
    """The summary, the seconds, and the peak RSS in MB."""
    command = [sys.executable, "-c", _MEASURE, sys.executable, "-m", "observatory", "report", str(folder), "--json"]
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


def main():
    ends = Plan(1, STEPS), RunEnd(1.2 * STEPS, "finished")
    bodies = [[ends[0], *steps(is_slow), ends[1]] for is_slow in (False, True)]
    bodies = ["".join(record_format.encode(event) + "\n" for event in body) for body in bodies]
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(RANKS):
            info = RunInfo("generated", "generated", "train", time.time(), rank, rank % 8, RANKS)
            header = record_format.encode_header(info, this_writer(5.0))
            Path(folder, record_format.file_name(rank)).write_text(f"{header}\n{bodies[rank == STRAGGLER]}")
        size = sum(entry.stat().st_size for entry in os.scandir(folder))
        summary, seconds, megabytes = timed_report(folder)
    print(f"{size / 1e6:.0f} MB of records: {seconds:.1f} s, {megabytes:.0f} MB. {summary['findings'][0]['message']}")
    sys.exit((summary["samples"], summary["findings"][0]["evidence"]["rank"]) != (8 * RANKS * STEPS, STRAGGLER))


if __name__ == "__main__":
    main()
