"""The plumbing of `make gpu-check`. `make gpu-rehearsal` runs all of its groups."""

import dataclasses
import math
import subprocess
import sys
import time
import venv

import pytest

from benchmarks.gpu_check import machine, runner
from benchmarks.gpu_check.plan import GROUPS, ROOT, Group
from benchmarks.gpu_check.results import Results
from benchmarks.gpu_check.step_cost import rows_for_a_step
from benchmarks.gpu_check.watched import watched
from observatory.core.errors import RecordError
from tests.support.toys import Toy, rows, trained

pytestmark = pytest.mark.newest_only


def check(out, *arguments, python=sys.executable):
    command = [python, "-m", "benchmarks.gpu_check", "--out", out, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True), out.read_text()


def test_a_rehearsal_runs_its_tests_and_claims_nothing(tmp_path):
    done, text = check(tmp_path / "results.md", "--rehearse", "--only", "driver")
    assert done.returncode == 0, text
    assert text.startswith("# A rehearsal: this is no GPU result")
    assert "In all: 1 not run, 2 rehearsed." in text
    assert "| not run | Skipped: needs two CUDA devices |" in text


def test_a_bare_python_is_told_what_it_lacks(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    done, text = check(tmp_path / "results.md", python=tmp_path / "bare/bin/python")
    assert (done.returncode, done.stdout.startswith("Needed and missing: torch, transformers, ")) == (2, True)
    assert (f"In all: {len(GROUPS)} not run." in text, "No module named 'torch'" in text) == (True, True)


def test_groups_import_no_package_that_they_do_not_name():
    absent = [*machine.OPTIONAL, "datasets", "opentelemetry", "optuna", "pydantic", "trl", "wandb"]
    modules = {group.module or f"tests.gpu.{group.file[:-3]}" for group in GROUPS if not group.packages}
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); sys.path.insert(0, {str(machine.STAND_INS)!r})"
    command = [sys.executable, "-c", f"{code}; import {', '.join(sorted(modules))}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_gpu_test_has_a_group():
    """A file's last group takes all that the others leave."""
    last = {group.file: group.pattern for group in GROUPS if group.file}
    assert last == {path.name: "" for path in ROOT.glob("tests/gpu/test_*.py")}


@dataclasses.dataclass(frozen=True)
class Script(Group):
    code: str = ""

    def command(self, lines):
        start = "import os, sys, time; from benchmarks.gpu_check.results import tell; lines = sys.argv[1]"
        return [sys.executable, "-c", f"{start}; {self.code}", lines]


def test_a_hang_or_a_crash_loses_nothing_else(tmp_path):
    groups = [
        Script("hangs", seconds=0.5, code="time.sleep(600)"),
        Script("dies", code="tell(lines, 'a', 'met'); tell(lines, 'b', 'running'); sys.exit('its last words')"),
        Script("lacks", packages=("no-such-package",)),
        Script("ends", code="tell(lines, 'c', 'missed', '2%')"),
    ]
    results = Results(tmp_path / "results.md", groups, is_rehearsal=False)
    runner.run(groups, results, side_by_side=1, end=math.inf)
    text = results.path.read_text()
    for part in (
        "| The group's process | failed | The group was ended at its limit",
        "| a | met |  |\n| b | failed | The process ended with code 1. |",
        "its last words",
        "| The whole group | not run | It needs no-such-package. |",
        "| c | missed | 2% |",
    ):
        assert part in text


@pytest.mark.parametrize(
    ("groups", "has_passed"), [(["ends", "lacks"], True), (["lacks"], False), (["ends", "hangs"], False)]
)
def test_a_check_passes_only_if_something_ran_and_its_time_sufficed(tmp_path, groups, has_passed):
    known = [
        Script("ends", code="tell(lines, 'a', 'met')"),
        Script("lacks", packages=("no-such-package",)),
        Script("hangs", code="time.sleep(600)"),
    ]
    groups = [group for group in known if group.name in groups]
    results = Results(tmp_path / "results.md", groups, is_rehearsal=False)
    runner.run(groups, results, side_by_side=2, end=time.monotonic() + (2 if known[2] in groups else 60))
    assert results.has_passed() == has_passed


def test_a_benchmark_refuses_a_run_that_was_not_watched_whole():
    with pytest.raises(RuntimeError, match="recorded 2 of 3 steps"), watched({}, 3):
        trained(Toy(), rows(4))
    with pytest.raises(RecordError), watched({}, 2):
        trained(Toy(), rows(4), ours=False)


@pytest.mark.parametrize("host_seconds", [0.005, 0.025, 0.045])
def test_the_step_is_brought_to_50_ms_however_slow_the_host(host_seconds):
    assert rows_for_a_step(lambda rows: max(host_seconds, rows / 1000), most=256) == 50
