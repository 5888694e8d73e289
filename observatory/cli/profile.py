"""`observatory profile`: asks a live run for a trace through a file, and reads the answer in its record."""

import contextlib
import secrets
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from observatory.core import parsing
from observatory.core.errors import ObservatoryError
from observatory.core.privacy import describe, quoted
from observatory.core.profile_request import MOST_STEPS, ProfileRequest, request_file
from observatory.core.text import counted, duration, printable
from observatory.report.reader import Record

_PAUSE = 0.3


def profile(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", envvar="OBSERVATORY_DIR", help="A run, or a folder above.")
    ] = Path(),
    steps: Annotated[int, typer.Option(min=1, max=MOST_STEPS, metavar="N", help="How many steps to trace.")] = 3,
    rank: Annotated[int, typer.Option(min=0, metavar="N", help="The rank to trace.")] = 0,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="How long to wait for the trace.")] = "10min",
) -> None:
    """Have a live run write a torch.profiler trace of its next steps, and print the file's path."""
    try:
        seconds = parsing.seconds(timeout)
    except ValueError as error:
        raise ObservatoryError(f"--timeout {quoted(timeout)}: {describe(error)}.") from None
    record = Record(folder)
    summary = record.summary()
    if rank not in summary["ranks"]:
        raise ObservatoryError(f"{record.folder} has no record of rank {rank}.")
    if (summary["kind"], summary["status"]) != ("train", "running"):
        raise ObservatoryError(f"{record.folder} is no live training run: {summary['verdict']}")
    request, file = ProfileRequest(secrets.randbits(32), steps), request_file(record.folder, rank)
    try:
        request.write(file)
    except OSError as error:
        raise ObservatoryError(f"Cannot write {file}: {error.strerror}.") from None
    print(f"Waiting for {counted(steps, 'step')} of {printable(summary['name'])}.", file=sys.stderr)
    try:
        print(printable(str(_trace(record, request, seconds))))
    finally:
        with contextlib.suppress(OSError):
            file.unlink()  # if the run has not taken it


def _trace(record: Record, request: ProfileRequest, seconds: float) -> Path:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(_PAUSE)
        summary = record.summary()
        for found in (found for rank in record.ranks for found in rank.findings):
            if found.code == "profiled" and found.evidence.get("request") == request.id:
                if "trace" not in found.evidence:
                    raise ObservatoryError(found.message)
                return record.folder / str(found.evidence["trace"])
        if summary["status"] != "running":
            raise ObservatoryError(f"The run ended before it took a trace: {summary['verdict']}")
    raise ObservatoryError(f"No trace after {duration(seconds)}. If the run has begun one, it goes to {record.folder}.")
