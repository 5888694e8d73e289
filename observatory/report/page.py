"""One run or several as an HTML page, with nothing to fetch."""

import base64
import hashlib
import html
import os
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

import jinja2

from observatory.core.record_format import plain
from observatory.core.text import duration, size
from observatory.detectors.summary import Summary
from observatory.report.arguments import differing
from observatory.report.breakdown import breakdown_of
from observatory.report.charts import payload, sections, single_values
from observatory.report.facts import facts
from observatory.report.reader import Record
from observatory.report.shown import ShownRun
from observatory.report.terminal import advice_of, render, stack_lines, title_of


@dataclass(frozen=True)
class Page:
    """A notebook shows it inline, and a terminal as text."""

    html: str = field(repr=False)
    summary: Summary

    def _repr_html_(self) -> str:
        # Without allow-same-origin, its scripts cannot reach the notebook.
        style = "width: 100%; height: 900px; border: 0"
        return f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(self.html)}" style="{style}"></iframe>'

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


def page_of(*records: Record) -> Page:
    """Several runs share its charts. Its summary is the first one's."""
    runs = [ShownRun(record, index, len(records)) for index, record in enumerate(records)]
    drawn = sections(runs)
    scripts = [_file("uplot/uPlot.iife.min.js"), _file("page.js")]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    helpers = (advice_of, breakdown_of, duration, facts, single_values, size, stack_lines, title_of)
    text = environment.from_string(_file("page.html")).render(
        {helper.__name__: helper for helper in helpers},
        runs=runs,
        arguments=differing([run.summary["arguments"] for run in runs]),
        sections=drawn,
        data=plain(payload(runs, [chart for charts in drawn.values() for chart in charts])),
        scripts=scripts,
        hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
        library_style=_file("uplot/uPlot.min.css"),
        library_licence=_file("uplot/LICENSE"),
    )
    return Page(text.encode(errors="replace").decode(), runs[0].summary)


def _file(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
