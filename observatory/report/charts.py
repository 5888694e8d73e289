"""The page's charts, as SVG. No text of the user's is drawn, so none can be taken for markup."""

import io
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from observatory.core.events import PHASES
from observatory.detectors.totals import RankTotals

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
    "waiting": "#eceff3",
}
_REMEDIES = {"oom-recovered", "offload-fallback", "memory-reclaimed", "remedy-lifted"}
_MOST_RANKS = 32
_STYLE: Any = {"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


def charts(ranks: Sequence[RankTotals], by_rank: list[dict[str, Any]]) -> dict[str, str]:
    """By title. One with nothing to show is left out."""
    first = ranks[0]
    drawings = {
        "Step time by phase": lambda axes: _step_time(axes, first),
        "Loss": lambda axes: _loss(axes, first),
        "Device memory": lambda axes: _device_memory(axes, first),
        "Host memory": lambda axes: _host_memory(axes, first),
        "Ranks side by side": lambda axes: _ranks(axes, by_rank),
        "Time by component": lambda axes: _components(axes, first),
    }
    drawn = {}
    with matplotlib.rc_context(_STYLE):
        for title, draw in drawings.items():
            figure = Figure(figsize=(6.2, 2.7), layout="constrained")
            if draw(axes := figure.subplots()):  # type: ignore[no-untyped-call]
                if axes.get_legend_handles_labels()[0]:
                    figure.legend(loc="outside upper center", ncols=6, frameon=False, handlelength=1, columnspacing=1)
                figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
                drawn[title] = text.getvalue()[text.getvalue().index("<svg") :]
    return drawn


def _step_time(axes: Axes, rank: RankTotals) -> bool:
    """Without the first step, whose warm-up would dwarf the rest."""
    buckets = rank.history.buckets[1:] or rank.history.buckets
    if not buckets:
        return False
    edges = [buckets[0].last_step - buckets[0].steps + 0.5, *(s.last_step + 0.5 for s in buckets)]
    below = [0.0] * len(buckets)
    for phase in PHASES:
        above = [base + 1000 * s.seconds.get(phase, 0) / s.steps for base, s in zip(below, buckets, strict=True)]
        if above != below:
            axes.stairs(above, edges, baseline=below, fill=True, color=_COLOURS[phase], label=phase)
        below = above
    axes.set(xlabel="step", ylabel="ms", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return True


def _loss(axes: Axes, rank: RankTotals) -> bool:
    points = [(s.last_step, s.loss) for s in rank.history.buckets if s.loss is not None]
    if not points:
        return False
    axes.plot(*zip(*points, strict=True), color=_COLOURS["forward"], marker="." if len(points) < 60 else None)
    bad = [found.step for found in rank.findings if found.code == "nonfinite-loss" and found.step]
    _mark(axes, bad or [step for step, loss in points if not math.isfinite(loss)], "not finite", _COLOURS["recovery"])
    axes.set(xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return True


def _device_memory(axes: Axes, rank: RankTotals) -> bool:
    known = [s for s in rank.history.buckets if s.allocated is not None]
    if not known:
        return False
    lines = {
        "between steps": [(s.end, s.allocated or 0) for s in known],
        "peak so far": [(s.end, s.peak) for s in known if s.peak is not None],
    }
    return _memory(axes, rank, lines, rank.device.get("capacity"))


def _host_memory(axes: Axes, rank: RankTotals) -> bool:
    return bool(rank.host) and _memory(axes, rank, {"in use": rank.host_history}, rank.host and rank.host.limit)


def _memory(axes: Axes, rank: RankTotals, lines: dict[str, list[tuple[float, int]]], limit: int | None) -> bool:
    most = max([limit or 0, *(amount for points in lines.values() for _, amount in points)])
    unit, scale = ("GiB", 1 << 30) if most >= 1 << 31 else ("MiB", 1 << 20)
    for (label, points), colour in zip(lines.items(), (_COLOURS["forward"], _COLOURS["backward"]), strict=False):
        times, amounts = [at for at, _ in points], [amount / scale for _, amount in points]
        axes.plot(
            [*times, rank.wall],
            amounts + amounts[-1:] if points else [math.nan],
            color=colour,
            label=label,
            drawstyle="steps-post",
        )
    if limit:
        axes.axhline(limit / scale, color="#444444", linestyle="--", linewidth=1, label="limit")
    buckets = rank.history.buckets
    steps = {found.step for found in rank.findings if found.code in _REMEDIES and found.step}
    remedies = [s.end for s in buckets if any(s.last_step - s.steps < step <= s.last_step for step in steps)]
    _mark(axes, remedies, "remedy", _COLOURS["recovery"])
    if collections := [s.end for s in buckets if s.full_collections]:
        axes.plot(collections, [0] * len(collections), "^", color=_COLOURS["gc"], label="full gc", clip_on=False)
    axes.set(xlabel="seconds", ylabel=unit, ylim=(0, 1.05 * most / scale or 1))
    return True


def _ranks(axes: Axes, by_rank: list[dict[str, Any]]) -> bool:
    """Of very many, those that wait least, since the others wait for them."""
    known = [rank for rank in by_rank if rank["seconds_per_step"]]
    if len(known) < 2:
        return False
    shown = sorted(known, key=lambda rank: rank["seconds_per_step"]["waiting"])[:_MOST_RANKS]
    shown.sort(key=lambda rank: rank["rank"])
    names, below = [str(rank["rank"]) for rank in shown], [0.0] * len(shown)
    for phase, colour in _COLOURS.items():
        if any(heights := [1000 * rank["seconds_per_step"][phase] for rank in shown]):
            axes.bar(names, heights, bottom=below, color=colour, label=phase, width=0.7)
            below = [base + height for base, height in zip(below, heights, strict=True)]
    axes.set(
        xlabel="rank" if len(shown) == len(known) else f"the {len(shown)} ranks that wait least", ylabel="ms a step"
    )
    axes.tick_params("x", labelrotation=90 * (len(shown) > 16))
    return True


def _components(axes: Axes, rank: RankTotals) -> bool:
    uses = {name: use for name, use in rank.components.items() if name.replace(".", "_").isidentifier()}
    axes.barh(list(uses), [use.seconds for use in uses.values()], color=_COLOURS["forward"])
    axes.set(xlabel="seconds")
    return bool(uses)


def _mark(axes: Axes, places: Sequence[float], label: str, colour: str) -> None:
    for index, place in enumerate(places):
        axes.axvline(place, color=colour, linewidth=1, label=None if index else label)
