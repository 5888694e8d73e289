"""A summary as terminal text: the verdict, then the evidence, then each finding with its next step."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from observatory.core.text import counted, duration, printable, size
from observatory.diagnosis.summary import Summary

_WIDTH = 110


def render(summary: Summary, *, most_per_code: int | None = None) -> str:
    lines = [_wrapped(f"Observatory: {summary['verdict']}", "", "  ")]
    lines += [_wrapped(value, f"  {label:<8}", " " * 10) for label, value in _facts(summary) if value]
    shown: Counter[str] = Counter()
    for found in summary["findings"]:
        shown[found["code"]] += 1
        if most_per_code is None or shown[found["code"]] <= most_per_code:
            lines += ["", render_finding(found, summary["world_size"])]
    if hidden := sum(max(count - (most_per_code or count), 0) for count in shown.values()):
        lines += ["", f"{counted(hidden, 'more finding')} of the same kinds: see `observatory report`."]
    return "\n".join(lines)


def render_finding(found: Mapping[str, Any], world_size: int) -> str:
    title = found["code"] if found["step"] is None else f"step {found['step']}  {found['code']}"
    if len(found["ranks"]) < world_size:
        title += f"  (rank {', '.join(map(str, found['ranks']))})"
    advice = "" if found["advice"].startswith("Nothing") else f"To avoid it: {found['advice']}"
    body = [_wrapped(text, "  ", "  ") for text in (found["message"], found["action"], advice) if text]
    return "\n".join([printable(title), *body])


def _wrapped(text: str, first: str, rest: str) -> str:
    return textwrap.fill(
        printable(text), _WIDTH, initial_indent=first, subsequent_indent=rest, break_long_words=False,
        break_on_hyphens=False,
    )  # fmt: skip


def _joined(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _facts(summary: Summary) -> Iterator[tuple[str, str]]:
    def show(key: str, form: str) -> str:
        return "" if summary.get(key) is None else form.format(summary[key])

    ranks, world = summary["ranks"], summary["world_size"]
    of_ranks = f"{world} ranks" if len(ranks) == world else f"counts from {len(ranks)} of {world} ranks"
    yield "run", _joined(summary["name"], f"{summary['kind']} on {summary['device']}", world > 1 and of_ranks)
    yield (
        "work",
        _joined(
            summary["kind"] == "train" and counted(summary["steps"], "step"),
            summary["skipped_steps"] and f"{summary['skipped_steps']} of them skipped",
            show("epochs", "{:.2f} epochs"),
            show("samples", "{:,} samples"),
            show("tokens", "{:,} tokens"),
            summary["evaluations"] and counted(summary["evaluations"], "evaluation"),
            summary["checkpoints"] and counted(summary["checkpoints"], "checkpoint"),
        ),
    )
    wall = summary["wall_seconds"]
    shares = sorted(summary["seconds"].items(), key=lambda item: -item[1])
    phases = _joined(*(f"{phase} {seconds / wall:.0%}" for phase, seconds in shares if seconds > 0.005 * wall > 0))
    yield "time", phases and f"{duration(wall)}: {phases}"
    speed = show("samples_per_second", "{:,.1f} samples/s"), show("tokens_per_second", "{:,.0f} tokens/s")
    yield "speed", _joined(*speed, show("mfu", "MFU {:.1%}"))
    losses = summary["losses"] | {name: value for name, value in summary["evaluation"].items() if "loss" in name}
    yield "loss", _joined(show("loss", "{:.4g}"), *(f"{name} {value:.4g}" for name, value in losses.items()))
    yield "memory", _joined(_device_memory(summary["device_memory"]), _host_memory(summary["host_memory"]))
    yield "gpu", _gpu(summary["gpu"] or {})
    yield (
        "lost",
        _joined(
            summary["dropped_events"] and f"{summary['dropped_events']:,} intervals to a full queue",
            summary.get("damaged_lines") and f"{counted(summary['damaged_lines'], 'damaged line')} of the record",
        ),
    )
    yield "record", summary.get("path", "")


def _device_memory(memory: dict[str, int] | None) -> str:
    if not memory:
        return ""
    used = f"device peak {size(memory['peak'])}" if "peak" in memory else f"device {size(memory['allocated'])}"
    return used + (f" of {size(memory['capacity'])}" if "capacity" in memory else "")


def _host_memory(memory: dict[str, Any] | None) -> str:
    return f"host RSS {size(memory['peak_rss'])} of {size(memory['limit'])} ({memory['source']})" if memory else ""


def _gpu(gpu: dict[str, Any]) -> str:
    return _joined(
        "energy_joules" in gpu and f"{gpu['energy_joules'] / 3600:.1f} Wh",
        "temperature_celsius" in gpu and f"{gpu['temperature_celsius']:.0f} C",
        gpu.get("throttled") and f"throttled by {' and '.join(gpu['throttled'])}",
    )
