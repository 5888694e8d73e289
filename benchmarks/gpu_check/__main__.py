"""Runs the GPU tests, the riskiest first, then the benchmarks, and writes one file of results."""

import argparse
import dataclasses
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu_check import machine, runner
from benchmarks.gpu_check.plan import BY_NAME, GROUPS, ROOT
from benchmarks.gpu_check.results import Results

_SHARE_OF_TESTS = 0.5  # of the time, so that slow tests leave the benchmarks theirs
_GIB_A_GROUP, _CORES_A_GROUP = 6, 2
_REHEARSAL_PATIENCE = 5  # the simulated device's kernels are the CPU's


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the simulated device, at small sizes")
    parser.add_argument("--only", nargs="+", choices=BY_NAME, default=BY_NAME, metavar="GROUP", help=", ".join(BY_NAME))
    parser.add_argument("--minutes", type=float, default=9.5, help="for the whole check (default: %(default)s)")
    parser.add_argument("--out", type=Path, help="default: gpu-check.md, or gpu-rehearsal.md")
    return parser.parse_args()


def _set_environment(is_rehearsal):
    for name in [name for name in os.environ if name.startswith(("OBSERVATORY_", "OTEL_"))]:
        del os.environ[name]  # no test run is to reach the user's sinks
    stand_ins = None if machine.version("orjson") else str(machine.STAND_INS)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH"), stand_ins]))
    os.environ.update(PYTHONPATH=path, HF_HUB_OFFLINE="1", GPU_CHECK_REHEARSAL=str(int(is_rehearsal)))
    # On several devices Trainer would use nn.DataParallel.
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if is_rehearsal else first


def _software():
    describe = ["git", "-C", ROOT, "describe", "--always", "--dirty"]
    commit = shutil.which("git") and subprocess.run(describe, capture_output=True, text=True).stdout
    facts = {"Date": time.strftime("%Y-%m-%d %H:%M %Z"), "Commit": commit or "unknown", "System": platform.platform()}
    facts |= {"Cores": len(os.sched_getaffinity(0)), "Python": platform.python_version()}
    for package in ("torch", "transformers", "accelerate", *machine.OPTIONAL):
        facts[package] = machine.version(package) or "missing"
    for title, packages in (("Needed and missing", machine.needed()), ("Optional and missing", machine.OPTIONAL)):
        facts[title] = ", ".join(package for package in packages if not machine.version(package)) or "none"
        print(f"{title}: {facts[title]}", flush=True)
    return facts


def _hardware(seconds):
    """Or the reason why nothing can run."""
    command = [sys.executable, "-m", machine.__name__]
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return f"Importing the libraries and opening the device took over {seconds:.0f} s."
    if done.returncode:
        return done.stderr.strip().rpartition("\n")[2] or f"Opening the device ended with code {done.returncode}."
    return json.loads(done.stdout.splitlines()[-1])


def main():
    start, given = time.monotonic(), _arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the groups' processes end too
    _set_environment(given.rehearse)
    patience = _REHEARSAL_PATIENCE if given.rehearse else 1
    seconds = 60 * given.minutes * patience
    groups = [dataclasses.replace(g, seconds=g.seconds * patience) for g in GROUPS if g.name in given.only]
    results = Results(
        given.out or Path("gpu-rehearsal.md" if given.rehearse else "gpu-check.md"), groups, given.rehearse
    )
    results.facts |= _software()
    results.write()
    if isinstance(hardware := _hardware(seconds * _SHARE_OF_TESTS), str):
        results.waiting = hardware
        results.write()
        print(f"Nothing can run. {hardware}", file=sys.stderr)
        return 2
    by_memory = int(hardware.get("Free, GiB", sys.maxsize) // _GIB_A_GROUP)
    side_by_side = max(1, min(results.facts["Cores"] // _CORES_A_GROUP, by_memory))
    results.facts |= hardware | {"Groups side by side": side_by_side}
    timed, others = [g for g in groups if g.is_timed], [g for g in groups if not g.is_timed]
    runner.run(others, results, side_by_side, start + seconds * (_SHARE_OF_TESTS if timed else 1))
    runner.run(timed, results, 1, start + seconds)
    print(f"{'A rehearsal, and no GPU result' if given.rehearse else 'In all'}: {results.tally()}. See {results.path}.")
    return 0 if results.has_passed() else 1


if __name__ == "__main__":
    sys.exit(main())
