"""How the processes of a checked script tell the command where they have stopped."""

import json
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple, NoReturn

VARIABLE = "CHECKED_BY_OBSERVATORY"  # holds an `Order`
_LINGER = 60.0  # seconds


class Order(NamedTuple):
    folder: str  # the command's own, for the outcomes and the records
    steps: int

    @classmethod
    def given(cls) -> "Order":
        return cls(*json.loads(os.environ[VARIABLE]))


class Outcome(NamedTuple):
    cause: str = ""  # a clause, such as "it was about to save". Empty after all the steps that were asked for.
    has_failed: bool = False
    record: str | None = None  # the folder of the run, if it trained
    steps: int = 0
    planned_steps: int | None = None  # from the first of these
    seconds_per_step: float | None = None
    is_warming_up: bool = False
    ranks_here: int = 1


def outcomes_in(folder: Path) -> list[Outcome]:
    return [Outcome(*json.loads(file.read_bytes())) for file in sorted(folder.glob("*.outcome"))]


def end_with(outcome: Outcome) -> NoReturn:
    """Waits to be killed. A process that left would set off what follows it, and fail the ranks that wait for it."""
    try:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
    finally:
        try:
            (file := Path(Order.given().folder, f"{time.time_ns()}-{os.getpid()}")).write_text(json.dumps(outcome))
            file.rename(file.with_suffix(".outcome"))
            time.sleep(_LINGER)
        finally:
            os._exit(1)  # past `finally` and atexit
