"""The commands."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from observatory.core.errors import ObservatoryError
from observatory.core.record_format import plain
from observatory.core.text import printable
from observatory.core.version import VERSION
from observatory.report.reader import read_summary
from observatory.report.terminal import render

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        print(VERSION)
        raise typer.Exit


@app.callback()
def observatory(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Read what Observatory recorded about a run."""


@app.command()
def report(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", envvar="OBSERVATORY_DIR", help="A run, or a folder above.")
    ] = (Path()),
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Show the newest run under DIR, or the run that DIR is."""
    summary = read_summary(folder.expanduser())
    text = json.dumps(plain(summary), indent=2) if as_json else render(summary)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def main() -> None:
    try:
        app(prog_name="observatory")
    except ObservatoryError as error:
        print(f"observatory: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
