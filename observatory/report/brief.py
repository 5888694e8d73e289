"""A job's figures for `observatory list`. Those of a long record that has ended are kept in a file beside it."""

import contextlib
import json
import zlib
from pathlib import Path
from typing import Any

from observatory.core.record_format import plain
from observatory.core.version import VERSION
from observatory.detectors.summary import Summary, summarize
from observatory.detectors.totals import RankTotals
from observatory.report.job import standing, whole
from observatory.report.search import rank_files

Brief = dict[str, Any]
FILE = ".list.json"
_WORTH_KEEPING = 16 << 10  # bytes of record
_KEYS = ("status", "verdict", "global_step", "planned_steps", "loss", "evaluation", "logged")


def brief_of(summary: Summary) -> Brief:
    job, attempts = whole(summary), summary.get("attempts") or [summary]
    brief = {key: job[key] for key in (*_KEYS, "samples_per_second", "tokens_per_second")} | {
        "device_peak": job.get("device_peak") or (job["device_memory"] or {}).get("peak"),
        "host_peak_rss": job["host_memory"] and job["host_memory"]["peak_rss"],
        "wall_seconds": sum(attempt["wall_seconds"] for attempt in attempts),
        "faults": sorted({found["code"] for found in standing(job["findings"]) if found["severity"] != "info"}),
        "attempts": [attempt["run"] for attempt in attempts],
        "continues": [attempt["run"] for attempt in attempts[:-1] if not _has_own_result(attempt)],
    }
    return dict(plain(brief))


def _has_own_result(attempt: dict[str, Any]) -> bool:
    """It finished, and a later run branched off before its end, as in a sweep from one checkpoint."""
    steps = (attempt["last_step"] or 0) - (attempt["first_step"] or 1) + 1
    return bool(attempt["status"] == "finished" and steps > attempt["kept_steps"])


def record_size(folder: Path) -> int:
    return sum(file.stat().st_size for file in rank_files(folder))


def keep(folder: Path, brief: Brief, size: int, namesakes: int | None = None) -> None:
    """`size` is the record's, from before it was read. A resumed run also depends on its earlier `namesakes`."""
    if size >= _WORTH_KEEPING:
        with contextlib.suppress(OSError):  # a folder that is read-only is read in full each time
            (folder / FILE).write_text(json.dumps({"of": _stamp(brief, size), "namesakes": namesakes, "brief": brief}))


def keep_at_end(folder: Path, run: RankTotals) -> None:
    """Spares the first listing the reading of a run that is a whole job: one rank, from step 1."""
    if run.info.world_size == 1 and run.first_step == 1 and not run.dropped:
        with contextlib.suppress(OSError):
            if (size := record_size(folder)) >= _WORTH_KEEPING:
                keep(folder, brief_of(summarize([run])), size)


def kept(folder: Path, run: str, size: int, namesakes: int) -> Brief | None:
    """A record only grows, so its size tells whether it has changed, also in a copy."""
    with contextlib.suppress(OSError, ValueError, TypeError, LookupError, RecursionError):
        if size >= _WORTH_KEEPING and (found := json.loads((folder / FILE).read_bytes())):
            brief: Brief = found["brief"]
            is_current = found["of"] == _stamp(brief, size) and found["namesakes"] in (None, namesakes)
            return brief if is_current and brief["attempts"][-1] == run else None
    return None


def _stamp(brief: Brief, size: int) -> list[object]:
    return [VERSION, size, zlib.crc32(json.dumps(brief).encode())]
