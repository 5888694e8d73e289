"""Each script in examples/ runs as a user would run it."""

import re
import subprocess
import sys
from pathlib import Path

from tests.support.toys import findings, report

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(script, *arguments):
    done = subprocess.run([sys.executable, EXAMPLES / script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_the_demo_finds_what_it_plants_and_the_model_learns(tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "1000000")  # or glibc's heap now and then hides so short a leak
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "1")  # or the page faults of that take a third of the time
    run("demo.py", "--output-dir", tmp_path)
    assert [found["step"] for found in findings("nonfinite-gradients")] == [12]
    assert findings("memory-leak") and not findings("eos-never-learned")
    assert "Corrected: nonfinite-loss, nonfinite-gradients." in report()["verdict"]
    assert (report()["steps"], report()["loss"] < 3.5) == (40, True)


def test_export(tmp_path):
    printed = run("export.py", tmp_path / "job")
    assert 'observatory_optimizer_steps_total{rank="0",run="job"} 16.0' in printed
    assert "train.step" in printed


def test_small_device():
    assert "that of the large device: True" in run("small_device.py")
    assert findings("offload-fallback")


def test_resume(tmp_path):
    assert "uninterrupted run: True" in run("resume.py", tmp_path)
    assert len(findings("checkpoint-incomplete")) == 2


def test_on_finding(tmp_path):
    assert "parameters-without-gradient" in run("on_finding.py", tmp_path)


def test_detector(tmp_path):
    run("detector.py", tmp_path)
    assert [found["step"] for found in findings("loss-too-high")] == [10]


def test_sink(tmp_path):
    assert re.findall(r"(\d+),\d\.\d+,256", run("sink.py", tmp_path)) == [str(step) for step in range(1, 17)]
