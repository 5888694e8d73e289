"""The commands. Each imports what it needs when it runs, so that the others start quickly."""

import io
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TextIO, TypeVar

import typer

from observatory.cli.profile import profile
from observatory.core import parsing
from observatory.core.errors import ObservatoryError
from observatory.core.privacy import describe, quoted, redacted
from observatory.core.record_format import plain
from observatory.core.text import printable
from observatory.core.version import VERSION
from observatory.report import comparison, gate, terminal
from observatory.report.reader import Record

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Folder = Annotated[Path, typer.Argument(metavar="DIR", envvar="OBSERVATORY_DIR", help="A run, or a folder above.")]
_HERE = Path()
T = TypeVar("T")


def _show_version(asked: bool) -> None:
    if asked:
        print(VERSION)
        raise typer.Exit


@app.callback()
def observatory(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Run a script under Observatory, and read what it recorded."""


@app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(help="train.py, -m MODULE, torchrun or accelerate, with arguments.")],
) -> None:
    """Run a script as it is, with the callback on each Trainer and each pipeline watched."""
    from observatory.cli.launcher import launch

    launch(command)


@app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def check(
    command: Annotated[list[str], typer.Argument(help="As for `run`.")],
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Optimizer steps to run.")] = 20,
) -> None:
    """Run the first steps of a script, save nothing, and say what would go wrong. Exits with 1 on a warning."""
    from observatory.cli.check.command import check as checked

    verdict = checked(command, steps)
    _print(verdict.text, blank_line=True)
    raise typer.Exit(verdict.code)


@app.command()
def report(
    folder: Folder = _HERE,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page that works offline.")] = None,
    perfetto: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a trace for Perfetto.")] = None,
    fail_on: Annotated[
        str | None,
        typer.Option(metavar="LEVEL", help="Exit with 1 on a `warning` or worse, or on an `error`. A death is both."),
    ] = None,
) -> None:
    """Show the newest run under DIR, or the run that DIR is."""
    level = None if fail_on is None else _parsed("--fail-on", parsing.one_of(gate.LEVELS), fail_on)
    record = Record(folder)
    summary = record.summary()
    if html:
        _write_page(html, [record])
    if perfetto:
        from observatory.report.perfetto import write_trace

        _write(perfetto, lambda file: write_trace(record, file))
    if as_json or not (html or perfetto):
        _print(json.dumps(plain(summary), indent=2) if as_json else terminal.render(summary))
    if level and (reasons := gate.failures(summary, level)):
        print(printable(f"Fails on {level}: {', '.join(reasons)}."), file=sys.stderr)
        raise typer.Exit(1)


@app.command("list")
def list_(
    folder: Annotated[Path, typer.Argument(metavar="DIR", envvar="OBSERVATORY_DIR", help="A folder of runs.")] = _HERE,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list, with all arguments of each run.")] = False,
) -> None:
    """Show each run under DIR, beside the arguments in which they differ."""
    from observatory.report import listing, table

    rows = listing.list_runs(folder)
    _print("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]" if as_json else table.render(rows))


@app.command()
def top(
    folder: Folder = _HERE,
    interval: Annotated[str, typer.Option(metavar="TIME", help="Between updates.")] = "1s",
    once: Annotated[bool, typer.Option("--once", help="Print one frame, and leave.")] = False,
) -> None:
    """Follow a live run until it ends."""
    from observatory.cli.top import follow

    follow(folder, _parsed("--interval", parsing.seconds, interval), once)


@app.command()
def compare(
    before: Annotated[Path, typer.Argument(metavar="A")],
    after: Annotated[Path, typer.Argument(metavar="B")],
    more: Annotated[list[Path] | None, typer.Argument(metavar="MORE", help="Further runs for the page.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page that overlays the runs.")] = None,
    threshold: Annotated[
        str | None,
        typer.Option(metavar="SHARE", help="Exit with 1 if B's time or device peak is over A's by this, such as 5%."),
    ] = None,
) -> None:
    """Show what changed from run A to run B."""
    limit = None if threshold is None else _parsed("--threshold", parsing.growth, threshold)
    if more and (limit is not None or not html):
        raise typer.BadParameter("More than two runs need --html, and cannot have --threshold.")
    records = [Record(path) for path in (before, after, *(more or ()))]
    if html:
        _write_page(html, records)
    if more:
        return
    runs = [record.summary() for record in records]
    _print(comparison.render(*runs))
    if limit is not None and (reasons := comparison.regressions(runs[0], runs[1], limit)):
        _print(printable(f"Past the threshold of {100 * limit:g}%: {'; '.join(reasons)}."), blank_line=True)
        raise typer.Exit(1)


app.command()(profile)


@app.command()
def doctor() -> None:
    """Show versions, devices, memory limits, exporters and known faults. Exits with 1 if an exporter fails."""
    from observatory.cli.doctor import examine

    raise typer.Exit(0 if examine() else 1)


@app.command()
def dashboards(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    force: Annotated[bool, typer.Option("--force", help="Write over files that differ.")] = False,
) -> None:
    """Write the Grafana dashboards, the alert rules and a compose file into DIR."""
    from observatory.dashboards.files import files

    contents = {Path(os.path.expanduser(folder), name): text for name, text in files().items()}
    changed = [path for path, text in contents.items() if os.path.isfile(path) and path.read_bytes() != text.encode()]
    if changed and not force:
        raise ObservatoryError(f"{changed[0]} is there already, and differs. Choose another folder, or pass --force.")
    for path, text in contents.items():
        _write(path, lambda file, text=text: file.write(text))  # type: ignore[misc]


def _write_page(path: Path, records: list[Record]) -> None:
    from observatory.report.page import page_of

    text = page_of(*records).html
    _write(path, lambda file: file.write(text))


def _parsed(option: str, parse: Callable[[object], T], value: str) -> T:
    try:
        return parse(value)
    except ValueError as error:
        raise ObservatoryError(f"{option} {quoted(value)}: {describe(error)}.") from None


def _print(text: str, blank_line: bool = False) -> None:
    try:
        print("\n" * blank_line + text, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at the exit fails again
        if not isinstance(error, BrokenPipeError):  # a reader that has had enough must not change the exit code
            raise ObservatoryError(f"Cannot write the output: {error.strerror}.") from None


def _write(path: Path, write: Callable[[TextIO], object]) -> None:
    path = Path(os.path.expanduser(path))
    if path.match("rank-*.jsonl"):
        raise ObservatoryError(f"{path} has the name of a record. Choose another name.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "w", encoding="utf-8", newline="\n") as file:
            write(file)
    except OSError as error:
        raise ObservatoryError(f"Cannot write {path}: {error.strerror}.") from None
    print(f"Wrote {printable(str(path))}", file=sys.stderr)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="observatory")
    except ObservatoryError as error:
        print(f"observatory: {printable(redacted(str(error)))}", file=sys.stderr)
        sys.exit(2)
