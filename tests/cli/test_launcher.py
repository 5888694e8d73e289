"""What `observatory run` does with commands as people type them, and with the Pythons that it meets."""

import os
import sys

import pytest

from observatory.cli.launcher import _resolved
from observatory.core.errors import ObservatoryError
from tests.support.cli import observatory

IS_INSTALLED = "import sys; print(sys.modules['observatory.runtime.installed'].keywords)"


def script(folder, text, mode=0o755):
    (file := folder / "train.sh").write_bytes(text.encode())
    file.chmod(mode)
    return file


def test_a_shell_script_is_found_in_the_working_folder_as_a_python_script_is(tmp_path):
    script(tmp_path, f'#!/bin/sh\n"{sys.executable}" -c "$1"\n')
    assert observatory("run", "train.sh", IS_INSTALLED, cwd=tmp_path).stdout == "{}\n"


@pytest.mark.parametrize(
    ("text", "mode", "cause"),
    [
        ("#!/bin/sh\n", 0o644, "is not executable"),
        ("python train.py\n", 0o755, "no #! line"),
        ("#!/bin/sh\r\n", 0o755, "its interpreter '/bin/sh\\r' does not exist"),
    ],
)
def test_a_script_that_cannot_start_is_told_why(text, mode, cause, tmp_path):
    assert cause in observatory("run", script(tmp_path, text, mode), code=2).stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["CUDA_VISIBLE_DEVICES=0", "python", "train.py"], "before `observatory run`"),
        (["python train.py"], "without quotes"),
        (["--mode", "watch", "train.py"], "OBSERVATORY_MODE="),
        (["--run-name=x", "train.py"], "OBSERVATORY_RUN_NAME="),
    ],
)
def test_a_command_in_the_wrong_form_is_told_the_right_one(words, cause):
    with pytest.raises(ObservatoryError, match=cause):
        _resolved(words)


def test_the_users_sitecustomize_keeps_its_name(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("PROXY = 7")
    os.environ["PYTHONPATH"] = str(tmp_path)
    assert observatory("run", "-c", "import sitecustomize; print(sitecustomize.PROXY)").stdout == "7\n"


def test_a_broken_sitecustomize_does_not_turn_observatory_off(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("raise ValueError('theirs')")
    os.environ["PYTHONPATH"] = str(tmp_path)
    assert observatory("run", "-c", IS_INSTALLED).stdout == "{}\n"


def test_a_process_that_runs_without_observatory_says_so():
    done = observatory("run", "env", "OBSERVATORY_MODE=wach", sys.executable, "-c", "print(1)")
    [line] = done.stderr.splitlines()
    assert (done.stdout, "runs without it" in line, "OBSERVATORY_MODE='wach'" in line) == ("1\n", True, True)
