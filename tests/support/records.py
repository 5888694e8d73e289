"""Records with figures that a test chooses."""

from observatory.core import record_format
from observatory.core.events import Interval, Plan, RunEnd, RunInfo


def written(parent, run, *, started=1, first=1, last=10, status="finished", seconds=1.0, world_size=1, metrics=None):
    """Rank 0 of a run whose steps have 4 samples each. Returns its folder."""
    steps = range(first, last + 1)
    end = len(steps) * seconds
    events = [
        Plan(first, last),
        *(Interval("step", step, (step - first) * seconds, {"forward": seconds}, samples=4) for step in steps),
        Interval("evaluate", last, end, {}, values=metrics or {}),
        RunEnd(end, status, "ValueError" if status == "failed" else None, None, None),
    ]
    info = RunInfo(run, "name", "train", 100.0 * started, 0, 0, world_size)
    header = record_format.encode_header(info, record_format.Writer(1, 0.0, "elsewhere", 5.0))
    (folder := parent / run).mkdir(parents=True)
    (folder / "rank-0.jsonl").write_text("\n".join([header, *map(record_format.encode, events), ""]))
    return folder


def recorded(folder, events, *, name="name", kind="train", started=0.0, rank=0, pid=1, **info):
    """One rank's file, with just these events. Returns its folder."""
    info = RunInfo(folder.name, name, kind, started, rank, checks={}, **info)
    header = record_format.encode_header(info, record_format.Writer(pid, 0.0, "elsewhere", 5.0))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / record_format.file_name(rank)).write_text("\n".join([header, *map(record_format.encode, events), ""]))
    return folder


def attempt(first, last, *others, planned=20, status="finished", startup=2.0):
    """The events of a training whose steps take a second each, and have the loss `first / step`."""
    end = startup + last - first + 1
    steps = (
        Interval("step", step, startup + step - first, {"forward": 1.0}, samples=4, loss=first / step)
        for step in range(first, last + 1)
    )
    error = {"failed": "ValueError", "killed": "SIGTERM"}.get(status)
    start = Plan(first, planned), Interval("between", first - 1, 0.0, {"other": startup})
    return [*start, *steps, *others, RunEnd(end, status, error)]
