"""A run as one HTML page, with no script and nothing to fetch."""

import html
import os
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

import jinja2

from observatory.core.text import duration, size
from observatory.detectors.summary import Summary
from observatory.report.breakdown import breakdown_of
from observatory.report.charts import charts
from observatory.report.facts import facts
from observatory.report.reader import Record
from observatory.report.terminal import advice_of, render, stack_lines, title_of


@dataclass(frozen=True)
class Page:
    """A notebook shows it inline, and a terminal as text."""

    html: str = field(repr=False)
    summary: Summary

    def _repr_html_(self) -> str:
        return (
            f'<iframe sandbox srcdoc="{html.escape(self.html)}" style="width: 100%; height: 900px; border: 0"></iframe>'
        )

    def __repr__(self) -> str:
        return render(self.summary)


def show(folder: str | os.PathLike[str] | None = None) -> Page:
    """Shows a run's report: as a page with charts in a notebook, and as text in a terminal.

    Args:
        folder: A run's record, or a folder whose newest run is shown. Default: `OBSERVATORY_DIR`, else the working
            folder.

    Returns:
        The report. Its `html` is the page, and its `summary` is what `observatory report --json` prints.

    Raises:
        RecordError: The folder has no record that can be read.

    Example:
        ```python
        trainer.train()
        observatory.show(trainer.args.output_dir)
        ```
    """
    return page_of(Record(Path(folder or os.environ.get("OBSERVATORY_DIR", "").strip() or ".")))


def page_of(record: Record) -> Page:
    summary = record.summary()
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    helpers = {helper.__name__: helper for helper in (advice_of, breakdown_of, stack_lines, title_of, size, duration)}
    drawn = charts(record.ranks, summary["by_rank"])
    text = template.render(helpers, summary=summary, tone=_tone(summary), facts=facts(summary), charts=drawn)
    return Page(text.encode(errors="replace").decode(), summary)


def _tone(summary: Summary) -> str:
    severities = {found["severity"] for found in summary["findings"]}
    if summary["death"] or summary["stalled"] or "error" in severities:
        return "error"
    if "warning" in severities:
        return "warning"
    return "healthy" if summary["verdict"].endswith("healthy.") else "info"
