"""What programs and dashboards rely on. A name may be added to the list, and none may leave it."""

import json
from pathlib import Path

import typer

import observatory
from observatory.cli.app import app
from observatory.core import findings, metrics, settings, spans
from observatory.report.reader import Record

FIXTURES = Path(__file__).parent / "fixtures"


def public_names():
    commands = typer.main.get_command(app).commands
    return {
        "python": [name for name in observatory.__all__ if getattr(observatory, name)],
        "settings": list(settings.OPTIONS),
        "switches": list(settings.SWITCHES),
        "commands": [
            " ".join([name, *(flag for option in command.params for flag in option.opts if flag.startswith("--"))])
            for name, command in commands.items()
        ],
        "metrics": [f"{metric.type} {' '.join((metric.name, *metric.labels))}" for metric in metrics.CATALOG],
        "spans": list(spans.CATALOG),
        "findings": list(findings.CATALOG),
        "report": list(Record(FIXTURES / "format-1/record").summary()),
    }


def test_the_public_names_are_those_that_are_pinned():
    assert public_names() == json.loads((FIXTURES / "public_names.json").read_text())
