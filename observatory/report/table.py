"""The rows of `observatory list` as a table, with one line for each run."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from rich.cells import cell_len

from observatory.core.text import counted, listed, printable, size
from observatory.report.arguments import UNSET, differing
from observatory.report.listing import Row

_MOST_ARGUMENTS, _WIDEST_VALUE = 8, 32


def render(rows: Sequence[Row]) -> str:
    arguments = list(differing([row["arguments"] for row in rows]).items())
    names = Counter(row["name"] for row in rows)

    def column(figure: Callable[[Row], Any], show: Callable[[Any], str]) -> list[str]:
        return [UNSET if (value := figure(row)) is None else show(value) for row in rows]

    peak = "device_peak" if any(row.get("device_peak") for row in rows) else "host_peak_rss"
    columns = [
        ("name", [printable(row["name"]) for row in rows]),
        ("run", column(lambda row: row["run"] if names[row["name"]] > 1 else None, printable)),
        ("status", [printable(row["status"]) for row in rows]),
        ("step", column(lambda row: row.get("global_step"), str)),
        ("loss", column(lambda row: row.get("loss"), _number)),
        ("eval_loss", column(lambda row: row.get("evaluation", {}).get("eval_loss"), _number)),
        ("samples/s", column(lambda row: row.get("samples_per_second"), _rate)),
        ("tokens/s", column(lambda row: row.get("tokens_per_second"), _rate)),
        ("device peak" if peak == "device_peak" else "host peak", column(lambda row: row.get(peak), size)),
        *((name, _shortened(values)) for name, values in arguments[:_MOST_ARGUMENTS]),
    ]
    padded = [_padded([title, *cells]) for title, cells in columns if set(cells) != {UNSET} or title == "name"]
    verdicts = ["verdict", *(printable(row["verdict"]) for row in rows)]
    lines = ["  ".join(cells) for cells in zip(*padded, verdicts, strict=True)]
    if more := [name for name, _ in arguments[_MOST_ARGUMENTS:]]:
        lines += ["", f"They differ in {counted(len(more), 'more argument')}, which --json has: {listed(more)}."]
    return "\n".join(lines)


def _number(value: float | str) -> str:
    return f"{float(value):.4g}"


def _rate(value: float | str) -> str:
    return f"{float(value):,.0f}" if float(value) >= 1000 else _number(value)


def _shortened(values: list[str]) -> list[str]:
    """Long values, such as paths, lose the beginning that they share."""
    long = [value for value in values if len(value) > _WIDEST_VALUE]
    shared = len(os.path.commonprefix(long))  # noqa: RUF071

    def cut(value: str) -> str:
        start = max(min(shared - 8, len(value) - _WIDEST_VALUE), 0)
        end = start + _WIDEST_VALUE
        return "..." * bool(start) + value[start:end] + "..." * (end < len(value))

    return list(map(cut, values))


def _padded(cells: list[str]) -> list[str]:
    widths = list(map(cell_len, cells))
    widest = max(widths)
    return [cell + " " * (widest - width) for cell, width in zip(cells, widths, strict=True)]
