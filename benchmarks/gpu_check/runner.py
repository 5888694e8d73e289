"""Runs each group in a process of its own, and ends it at its time limit."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_check import machine
from benchmarks.gpu_check.plan import ROOT
from benchmarks.gpu_check.results import FAILED, NOT_RUN, OUT_OF_TIME, RUNNING


class _Process:
    def __init__(self, group, folder, end):
        self.group, self.start = group, time.monotonic()
        self.end, self.is_cut_short = min(end, self.start + group.seconds), end < self.start + group.seconds
        self.lines, self.log = Path(folder, f"{group.name}.jsonl"), Path(folder, f"{group.name}.log")
        self.lines.touch()
        with self.log.open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.popen = subprocess.Popen(group.command(self.lines), cwd=ROOT, start_new_session=True, **streams)

    def is_over(self):
        return self.popen.poll() is not None or time.monotonic() > self.end

    def finish(self, results):
        if (code := self.popen.poll()) is None:
            self.popen.send_signal(signal.SIGUSR1)  # a worker then prints its stacks
            time.sleep(0.3)
        with contextlib.suppress(ProcessLookupError):  # with its ranks, which would hold the GPU
            os.killpg(self.popen.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver does not die
            self.popen.wait(5)
        results.read(self.group, self.lines)
        results.seconds[self.group.name] = time.monotonic() - self.start
        if code == 0:
            return
        if code is not None:
            status, why = FAILED, f"The process ended with code {code}."
        elif self.is_cut_short or time.monotonic() < self.end:
            status, why = OUT_OF_TIME, "The check's time was over, or it was stopped."
        else:
            status, why = FAILED, f"The group was ended at its limit of {self.group.seconds:.0f} s."
        names = [name for name, row in results.rows[self.group.name].items() if row[0] == RUNNING]
        for name in names or ["The group's process"]:
            results.note(self.group, name, status, why, self.log.read_text(errors="replace"))


def run(groups, results, side_by_side, end):
    """Starts them in their order. Nothing goes on after `end`, a reading of the monotonic clock."""
    waiting, running = list(groups), []
    with tempfile.TemporaryDirectory() as folder:
        try:
            while waiting or running:
                while waiting and len(running) < side_by_side:
                    group = waiting.pop(0)
                    if missing := [package for package in group.needs if not machine.version(package)]:
                        results.note(group, "The whole group", NOT_RUN, f"It needs {', '.join(missing)}.")
                    elif time.monotonic() >= end:
                        results.note(group, "The whole group", OUT_OF_TIME, "The check's time was over.")
                    else:
                        running.append(_Process(group, folder, end))
                for process in list(running):
                    results.read(process.group, process.lines)
                    if process.is_over():
                        running.remove(process)
                        process.finish(results)
                        print(f"{process.group.name}: {results.tally(process.group.name)}", flush=True)
                results.write()
                time.sleep(0.25)
        finally:
            for process in running:
                process.finish(results)
            results.write()
