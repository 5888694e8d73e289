"""What the page's charts show, as the data that page.js hands to uPlot."""

import bisect
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from observatory.core.events import PHASES
from observatory.detectors.history import Curve, StepBucket
from observatory.report.shown import ShownRun

_COLOURS = {
    "data": "#e69f00",
    "forward": "#0072b2",
    "backward": "#56b4e9",
    "optimizer": "#009e73",
    "gc": "#cc79a7",
    "log": "#f0e442",
    "evaluate": "#8c6d31",
    "save": "#6b4c9a",
    "recovery": "#d55e00",
    "other": "#b8bec6",
    "waiting": "#dde2e9",
}
_MARKS = {"info": "#8a94a3", "warning": "#c98300", "error": "#c8431b", "restart": "#6b4c9a"}
_SPEEDS = {"samples_per_second": "Samples a second", "tokens_per_second": "Tokens a second"}
_TRAINERS_OWN = ("_runtime", "_samples_per_second", "_steps_per_second", "model_preparation_time")
_MOST_RANKS = 32
_MOST_AREAS = 600
_MOST_POINTS = 120_000  # of all lines of a page, at 25 bytes each at most

Points = Sequence[tuple[Any, float]]


@dataclass
class Line:
    label: str
    colour: str
    points: Points
    style: str = "plain"  # or held, for a value that lasts until the next, or limit


@dataclass(frozen=True)
class Mark:
    x: float
    label: str
    colour: str


@dataclass
class Chart:
    title: str
    lines: list[Line]
    unit: str = ""
    axis: str = "step"
    form: str = "lines"  # or, stacked: areas, whose x are their right edges, and bars, whose x index `names`
    names: list[str] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)  # beside those of its axis


def sections(runs: Sequence[ShownRun]) -> dict[str, list[Chart]]:
    """By heading. What has nothing to show is left out."""
    alone = runs[0] if len(runs) == 1 else None
    planned = {
        "Learning": [
            _overlaid(runs, "Loss", "step", "loss"),
            *_each(runs, "evaluation"),
            *_each(runs, "losses"),
            _overlaid(runs, "Learning rate", "step", "learning_rate"),
            _overlaid(runs, "Gradient norm", "step", "grad_norm"),
        ],
        "Logged by the script": [*_each(runs, "logged"), *_each(runs, "spans", "Time in {}", "ms")],
        "Speed and memory": [
            _phases(alone) if alone else _overlaid(runs, "Step time", "step", "seconds", "ms"),
            *([_ranks(alone), _components(alone)] if alone else []),
            *([] if alone else (_overlaid(runs, title, "step", name) for name, title in _SPEEDS.items())),
            _device_memory(runs),
            _host_memory(runs),
        ],
    }
    drawn = {heading: [chart for chart in charts if _has_a_shape(chart)] for heading, charts in planned.items()}
    return {heading: charts for heading, charts in drawn.items() if charts}


def single_values(run: ShownRun) -> dict[str, float]:
    """Numbers that were reported once, and so make no curve."""
    return {
        name: points[0][1]
        for group in ("evaluation", "logged")
        for name, points in run.curves.get(group, {}).items()
        if len(points) == 1 and _is_wanted(group, name)
    }


def payload(runs: Sequence[ShownRun], charts: Sequence[Chart]) -> dict[str, Any]:
    most = _share([len(line.points) for chart in charts for line in chart.lines])
    marks: dict[str, list[dict[str, Any]]] = {"step": [], "seconds": []}
    for run in runs:
        for axis, mark in dict.fromkeys(_marks(run)):
            marks[axis].append(vars(mark) | ({"label": f"{run.label}, {mark.label}"} if runs[1:] else {}))
    return {"charts": [_plain(chart, most) for chart in charts], "marks": marks}


def _share(lengths: list[int]) -> int:
    """How many points a line may have. What short lines leave goes to the long ones."""
    left = _MOST_POINTS
    for index, length in enumerate(sorted(lengths)):
        if length > (share := left // (len(lengths) - index)):
            return share
        left -= length
    return _MOST_POINTS


def _plain(chart: Chart, most: int) -> dict[str, Any]:
    lines = []
    for line in chart.lines:
        points = _thinned(line.points, most) if chart.form == "lines" else line.points
        ys = [float(f"{y:.6g}") if math.isfinite(y) else None for _, y in points]
        xs = [x for x, _ in points]
        lines.append({"label": line.label, "colour": line.colour, "style": line.style, "x": xs, "y": ys})
    return vars(chart) | {"lines": lines, "marks": list(map(vars, chart.marks))}


def _thinned(points: Points, most: int) -> Points:
    curve = Curve(most)
    for point in points:
        curve.add(*point)
    return curve.points()


def _has_a_shape(chart: Chart) -> bool:
    chart.lines = [line for line in chart.lines if line.points]
    return sum(len(line.points) for line in chart.lines if line.style != "limit") > (chart.form != "bars")


def _is_wanted(group: str, name: str) -> bool:
    return group != "evaluation" or not name.endswith(_TRAINERS_OWN)


def _each(runs: Sequence[ShownRun], group: str, title: str = "{}", unit: str = "") -> list[Chart]:
    names = dict.fromkeys(name for run in runs for name in run.curves.get(group, {}) if _is_wanted(group, name))
    return [_overlaid(runs, title.format(name), group, name, unit) for name in names]


def _overlaid(runs: Sequence[ShownRun], title: str, group: str, name: str, unit: str = "") -> Chart:
    lines = []
    for run in runs:
        points = run.curves.get(group, {}).get(name, [])
        if group == "step" and (name == "seconds" or name in _SPEEDS):
            warm_ups = {attempt["first_step"] for attempt in run.summary["attempts"]}
            points = [point for point in points if point[0] not in warm_ups]
        scaled = [(step, 1000 * value if unit == "ms" else value) for step, value in points]
        lines.append(Line(run.label if runs[1:] else title, run.colour, scaled))
    return Chart(title, lines, unit)


def _kept_buckets(run: ShownRun) -> Iterator[tuple[float, StepBucket]]:
    """Each with the seconds that earlier attempts ran."""
    for offset, rank in run.timeline():
        through = math.inf if rank.kept_through is None else rank.kept_through
        yield from ((offset, bucket) for bucket in rank.history.buckets if bucket.last_step <= through)


def _phases(run: ShownRun) -> Chart:
    """Without the first step of an attempt, whose warm-up would dwarf the rest."""
    warm_ups = {id(rank.history.buckets[0]) for _, rank in run.timeline() if rank.history.buckets[1:]}
    buckets = [bucket for _, bucket in _kept_buckets(run) if id(bucket) not in warm_ups]
    stride = len(buckets) // _MOST_AREAS + 1
    columns: list[tuple[float, dict[str, float]]] = []
    for index in range(0, len(buckets), stride):
        group = buckets[index : index + stride]
        begin, end = group[0].last_step - group[0].steps + 0.5, group[-1].last_step + 0.5
        if not columns or begin > columns[-1][0]:
            columns.append((begin, {}))
        if end > columns[-1][0]:
            steps = sum(each.steps for each in group) or 1
            columns.append((end, {p: sum(each.seconds.get(p, 0) for each in group) / steps for p in PHASES}))
    return Chart("Step time by phase", _stacked(columns), "ms", form="areas")


def _stacked(columns: Sequence[tuple[float, dict[str, float]]]) -> list[Line]:
    return [
        Line(phase, colour, [(x, 1000 * seconds.get(phase, 0)) for x, seconds in columns])
        for phase, colour in _COLOURS.items()
        if any(seconds.get(phase) for _, seconds in columns)
    ]


def _ranks(run: ShownRun) -> Chart:
    """Of very many, those that wait least, since the others wait for them."""
    known = [rank for rank in run.summary["by_rank"] if rank["seconds_per_step"]]
    shown = sorted(known, key=lambda rank: rank["seconds_per_step"]["waiting"])[:_MOST_RANKS] if known[1:] else []
    shown.sort(key=lambda rank: rank["rank"])
    title = "Ranks side by side" + f", the {len(shown)} that wait least" * (len(shown) < len(known))
    lines = _stacked(list(enumerate(rank["seconds_per_step"] for rank in shown)))
    return Chart(title, lines, "ms", "rank", "bars", [str(rank["rank"]) for rank in shown])


def _components(run: ShownRun) -> Chart:
    uses, title = run.summary["components"], "Time by component"
    line = Line(title, run.colour, list(enumerate(use["seconds"] for use in uses.values())))
    return Chart(title, [line], "s", "component", "bars", list(uses))


def _device_memory(runs: Sequence[ShownRun]) -> Chart:
    lines = []
    for run in runs:
        known, end = run.curves.get("memory", {}), run.summary["global_step"]
        peak = _held(known.get("peak", []), end)
        between = _held(known.get("allocated", []), end)
        if runs[1:]:
            lines.append(Line(run.label, run.colour, peak or between, "held"))
        else:
            lines += [Line("between steps", run.colour, between, "held"), Line("peak so far", "#56b4e9", peak, "held")]
    limits = [(run.summary["device_memory"] or {}).get("capacity") for run in runs]
    chart = _memory("Peak device memory" if runs[1:] else "Device memory", "step", lines, limits)
    chart.marks = [] if runs[1:] else [_collection(b.last_step) for _, b in _collections(runs[0])]
    return chart


def _host_memory(runs: Sequence[ShownRun]) -> Chart:
    lines = []
    for run in runs:
        points = [(round(start + at, 2), used) for start, rank in run.timeline() for at, used in rank.host_history]
        end = round(sum(rank.wall for _, rank in run.timeline()), 2)
        lines.append(Line(run.label if runs[1:] else "in use", run.colour, _held(points, end), "held"))
    chart = _memory("Host memory", "seconds", lines, [(run.summary["host_memory"] or {}).get("limit") for run in runs])
    chart.marks = [] if runs[1:] else [_collection(offset + b.end) for offset, b in _collections(runs[0])]
    return chart


def _collections(run: ShownRun) -> list[tuple[float, StepBucket]]:
    """None if they are too many to tell apart."""
    found = [(offset, bucket) for offset, bucket in _kept_buckets(run) if bucket.full_collections]
    return found if len(found) <= 40 else []


def _collection(x: float) -> Mark:
    return Mark(x, "full garbage collection", _COLOURS["gc"])


def _held(points: Points, end: float | None) -> Points:
    return [*points, (end, points[-1][1])] if points and end and end > points[-1][0] else points


def _memory(title: str, axis: str, lines: list[Line], limits: Iterable[int | None]) -> Chart:
    """The limit is drawn where all runs have the same."""
    places = [x for line in lines for x, _ in line.points]
    limit, *others = set(limits)
    if places and limit and not others:
        lines.append(Line("limit", "#444444", [(min(places), limit), (max(places), limit)], "limit"))
    most = max((amount for line in lines for _, amount in line.points), default=0)
    unit, scale = ("GiB", 1 << 30) if most >= 1 << 31 else ("MiB", 1 << 20)
    for line in lines:
        line.points = [(x, amount / scale) for x, amount in line.points]
    return Chart(title, lines, unit, axis)


def _marks(run: ShownRun) -> Iterator[tuple[str, Mark]]:
    """Each with its axis. A finding on a step that was redone is not on the curves."""
    buckets = list(_kept_buckets(run))
    for found in run.findings:
        if (step := found["step"]) and not found.get("superseded"):
            label, colour = f"step {step}: {found['code']}", _MARKS.get(found["severity"], _MARKS["info"])
            yield "step", Mark(step, label, colour)
            if (index := bisect.bisect_left(buckets, step, key=lambda each: each[1].last_step)) < len(buckets):
                yield "seconds", Mark(round(buckets[index][0] + buckets[index][1].end, 2), label, colour)
    for attempt, (offset, _) in zip(run.summary["attempts"][1:], run.timeline()[1:], strict=True):
        label = f"attempt {attempt['attempt']} begins"
        yield "seconds", Mark(round(offset, 2), label, _MARKS["restart"])
        if attempt["first_step"]:
            yield "step", Mark(attempt["first_step"] - 0.5, label, _MARKS["restart"])
