"""Starts the script, waits until its processes have stopped, and then ends them all at once."""

import contextlib
import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from observatory.cli import launcher
from observatory.cli.check.files import remove_created
from observatory.cli.check.outcome import VARIABLE, Order, Outcome, outcomes_in
from observatory.cli.check.verdict import Verdict, verdict

_RANK_WAIT = 8.0  # seconds. A rank that has stopped early, as to save, leaves the others in a collective.
_POLL = 0.05


def check(words: list[str], steps: int) -> Verdict:
    command, environment = launcher.prepared(words)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # the script must not outlive us
    with tempfile.TemporaryDirectory(prefix="observatory-check-", ignore_cleanup_errors=True) as folder:
        environment |= {
            VARIABLE: json.dumps(Order(folder, steps)),
            "OBSERVATORY_DIR": str(Path(folder, "records")),
            "OBSERVATORY_SUMMARY": "0",
            "WANDB_MODE": "disabled",
        }
        try:
            process = subprocess.Popen(command, env=environment)
        except OSError as error:
            raise launcher.not_started(command, error) from None
        family = {psutil.Process(process.pid): None}
        try:
            outcomes = _wait(process, family, Path(folder))
            code = process.poll()
        finally:
            _kill(family)
            process.wait()
            remove_created(Path(folder))
        return verdict(outcomes, code)


def _wait(process: subprocess.Popen[bytes], family: dict[psutil.Process, None], folder: Path) -> list[Outcome]:
    deadline, next_census = None, 0.0
    while True:
        has_exited, outcomes, now = process.poll() is not None, outcomes_in(folder), time.monotonic()
        if outcomes:
            deadline = deadline or now + _RANK_WAIT
        if has_exited or (deadline and (now > deadline or len(outcomes) >= max(each.ranks_here for each in outcomes))):
            return outcomes
        if now >= next_census:  # of those whose parent may leave before them
            next_census = now + 1
            _count_in(family)
        time.sleep(_POLL)


def _count_in(family: dict[psutil.Process, None]) -> None:
    with contextlib.suppress(psutil.Error):
        family |= dict.fromkeys(next(iter(family)).children(recursive=True))


def _kill(family: dict[psutil.Process, None]) -> None:
    """Parents first: a shell would go on to its next line, and torchrun would start its ranks again."""
    _count_in(family)
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()
