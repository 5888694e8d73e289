"""The evidence of a summary as labelled lines, for the terminal and for the page."""

from collections import defaultdict
from typing import Any

from observatory.core.text import counted, duration, listed, size
from observatory.detectors.summary import Summary
from observatory.report.job import whole


def facts(summary: Summary) -> list[tuple[str, str]]:
    """Those of which nothing was measured are left out."""

    def show(key: str, form: str) -> str:
        return "" if summary.get(key) is None else form.format(summary[key])

    ranks, world = summary["ranks"], summary["world_size"]
    of_ranks = f"{world} ranks" if len(ranks) == world else f"counts from {len(ranks)} of {world} ranks"
    losses = summary["losses"] | {name: value for name, value in summary["evaluation"].items() if "loss" in name}
    spans = sorted(summary["spans"].items(), key=lambda item: -item[1])
    lines = {
        "run": _joined(summary["name"], f"{summary['kind']} on {summary['device']}", world > 1 and of_ranks),
        "job": _job(summary),
        **{f"#{each['attempt']}": _attempt(each) for each in (summary["attempts"] if summary.get("job") else [])},
        "work": _joined(
            summary["kind"] == "train" and counted(summary["steps"], "step"),
            summary["skipped_steps"] and f"{summary['skipped_steps']} of them skipped",
            show("epochs", "{:.2f} epochs"),
            show("samples", "{:,} samples"),
            show("tokens", "{:,} tokens"),
            summary["evaluations"] and counted(summary["evaluations"], "evaluation"),
            summary["checkpoints"] and counted(summary["checkpoints"], "checkpoint"),
            summary["pipeline_calls"] and counted(summary["pipeline_calls"], "pipeline call"),
            summary["denoising_steps"] and counted(summary["denoising_steps"], "denoising step"),
        ),
        "time": _time(summary["wall_seconds"], summary["seconds"]),
        "speed": _joined(
            show("samples_per_second", "{:,.1f} samples/s"),
            show("tokens_per_second", "{:,.0f} tokens/s"),
            show("mfu", "MFU {:.1%}"),
        ),
        "goodput": _goodput(summary["goodput"]),
        "loss": _joined(show("loss", "{:.4g}"), *(f"{name} {value:.4g}" for name, value in losses.items())),
        "logged": _some([f"{name} {value:.4g}" for name, value in whole(summary)["logged"].items()]),
        "spans": _some([f"{name} {duration(seconds)}" for name, seconds in spans]),
        "modules": _joined(*(_component(name, use) for name, use in summary["components"].items())),
        "loading": _moves(summary["moves"]),
        "weights": _placement(summary["placement"]),
        "offload": _joined(*map(_transfer, summary["transfers"])),
        "memory": _joined(_device_memory(summary["device_memory"]), _host_memory(summary["host_memory"])),
        "gpu": _gpu(summary["gpu"] or {}),
        "dropped": _joined(
            summary["dropped_events"] and counted(summary["dropped_events"], "event"),
            summary.get("damaged_lines") and f"{counted(summary['damaged_lines'], 'damaged line')} of the record",
        ),
        "record": summary.get("path", ""),
    }
    return [(label, text) for label, text in lines.items() if text]


def _joined(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _some(parts: list[str]) -> str:
    return listed(parts, 8)


def _job(summary: Summary) -> str:
    if not (job := summary.get("job")):
        return ""
    return (
        f"{counted(job['kept_steps'], 'step')} in {len(summary['attempts'])} attempts; restarting cost "
        f"{duration(job['restart_seconds'])}. Work, time and speed below are the last attempt's"
    )


def _attempt(attempt: dict[str, Any]) -> str:
    first, last, death = attempt["first_step"], attempt["last_step"], attempt["death"]
    steps = "no step" if not last else f"step {last}" if first == last else f"steps {first or 1} to {last}"
    text = f"{steps} in {duration(attempt['wall_seconds'])}, {attempt['status']}"
    text += f" ({death['detail']})" if death else ""
    if restart := attempt["restart"]:
        parts = (
            f"{duration(restart['redone_seconds'])} of lost work ({counted(restart['steps_redone'], 'step')})",
            f"{duration(restart['downtime_seconds'])} down",
            f"{duration(restart['startup_seconds'])} to start",
        )
        text += f"; its restart cost {duration(restart['seconds'])}: {_joined(*parts)}"
    return text


def _time(wall: float, seconds: dict[str, float]) -> str:
    shares = sorted(seconds.items(), key=lambda item: -item[1])
    phases = _joined(*(f"{phase} {time / wall:.0%}" for phase, time in shares if time > 0.005 * wall > 0))
    return phases and f"{duration(wall)}: {phases}"


def _goodput(goodput: dict[str, Any] | None) -> str:
    if not goodput:
        return ""
    text = f"{goodput['share']:.0%} of {duration(goodput['wall_seconds'])} became kept training"
    if goodput["restarts"]:
        text += (
            f", over {counted(goodput['restarts'], 'restart')} with {counted(goodput['steps_redone'], 'step')} redone"
        )
        text += f" and {duration(goodput['downtime_seconds'])} between the runs"
    return text


def _component(name: str, use: dict[str, Any]) -> str:
    return f"{name} {duration(use['seconds'])}" + (f" (peak {size(use['peak'])})" if use["peak"] else "")


def _moves(moves: list[dict[str, Any]]) -> str:
    by_kind = defaultdict(list)
    for move in moves:
        by_kind[move["kind"]].append(move["seconds"])
    return _joined(*(f"{counted(len(times), kind)} in {duration(sum(times))}" for kind, times in by_kind.items()))


def _placement(placement: dict[str, Any] | None) -> str:
    if not placement:
        return ""
    text = _joined(*(f"{size(amount)} on {place}" for place, amount in placement["places"].items()))
    if placement["capacity"]:
        state = " and optimizer state" if placement["optimizer_state"] is not None else ""
        verdict = "fits" if placement["fits"] else "does not fit"
        text += f"; with gradients{state} {size(placement['needed'])}, which {verdict} {size(placement['capacity'])}"
    return text


def _transfer(way: dict[str, Any]) -> str:
    return f"{way['via']} {way['direction']} {size(way['bytes'])} in {duration(way['seconds'])}"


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
