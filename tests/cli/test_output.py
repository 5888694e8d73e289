"""The commands, where their output cannot go as usual."""

import os
import subprocess

import pytest

from tests.support.cli import ROOT, command, observatory
from tests.support.records import written


def into(output, *arguments):
    return subprocess.run(command(*arguments), stdout=output, stderr=subprocess.PIPE, text=True, cwd=ROOT, timeout=60)


def test_a_reader_that_leaves_early_does_not_make_a_regression(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        done = into(pipe, "compare", written(tmp_path, "a"), written(tmp_path, "b"), "--threshold", "5%")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_named(tmp_path):
    with open("/dev/full", "wb") as full:
        done = into(full, "report", written(tmp_path, "a"), "--json")
    assert (done.returncode, done.stderr) == (2, "observatory: Cannot write the output: No space left on device.\n")


def test_the_doctor_names_what_is_malformed_on_an_ascii_terminal(tmp_path):
    os.environ.update(PYTHONIOENCODING="ascii", OBSERVATORY_DIR=str(tmp_path / "é"))
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = "http://me:secret@[::1:4318"
    printed = observatory("doctor", code=1).stdout
    assert ("\\xe9: ok" in printed, "FAILS, ValueError" in printed, "secret" in printed) == (True, True, False)
