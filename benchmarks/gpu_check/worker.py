"""The process of one group."""

import faulthandler
import functools
import importlib
import os
import signal
import sys
import tempfile
import traceback

from benchmarks.gpu_check.machine import is_rehearsal
from benchmarks.gpu_check.plan import BY_NAME, group_of
from benchmarks.gpu_check.results import FAILED, MET, NOT_RUN, RUNNING, tell

_NOT_REACHED = "The group ended before it."


class _PytestPlugin:
    def __init__(self, group, say):
        self.group, self.say = group, say

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if group_of(item.path.name, item.name) is self.group]
        for item in items:
            self.say(item.name, NOT_RUN, _NOT_REACHED)

    def pytest_runtest_logstart(self, nodeid):
        self.say(nodeid.partition("::")[2], RUNNING)

    def pytest_runtest_logreport(self, report):
        name = report.nodeid.partition("::")[2]
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self.say(
                name, FAILED, crash.message if crash else "", f"{report.longreprtext}\n{report.capstderr[-16_000:]}"
            )
        elif report.skipped:
            self.say(name, NOT_RUN, report.longrepr[2])
        elif report.when == "call":
            self.say(name, MET, f"{report.duration:.1f} s")


def _test(group, say):
    import pytest

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ["-q", "--tb=short", "-o", "addopts=", "-p", "no:cacheprovider"] + ["--simulated-device"] * is_rehearsal()
    code = pytest.main([f"tests/gpu/{group.file}", *options], [_PytestPlugin(group, say)])
    return 0 if code == pytest.ExitCode.TESTS_FAILED else code  # those are told already


def _measure(group, say):
    """A benchmark's `targets()` maps each target to a function that returns its status and its figures."""
    importlib.import_module("benchmarks.simulated" if is_rehearsal() else "tests.support.quiet")
    targets = importlib.import_module(group.module).targets()
    for name in targets:
        say(name, NOT_RUN, _NOT_REACHED)
    for name, measure in targets.items():
        say(name, RUNNING)
        try:
            say(name, *measure())
        except ModuleNotFoundError as error:
            say(name, NOT_RUN, f"It needs {error.name}.")
        except Exception as error:
            say(name, FAILED, repr(error), traceback.format_exc())
    return 0


def main(name, lines):
    faulthandler.register(signal.SIGUSR1, os.dup(2))  # pytest redirects the original
    group = BY_NAME[name]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as tempfile.tempdir:
        return (_test if group.file else _measure)(group, functools.partial(tell, lines))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
