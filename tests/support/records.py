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
