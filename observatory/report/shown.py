"""A job as the page shows it, alone or among others."""

import itertools
import string
from collections import Counter
from typing import Any

from observatory.detectors.totals import RankTotals
from observatory.report.job import standing, whole
from observatory.report.reader import Record

# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MOST_OF_A_CODE = 40  # on a page, so its runs share them


class ShownRun:
    def __init__(self, record: Record, index: int, count: int) -> None:
        """It is number `index`, from 0, of the page's `count` runs."""
        self.summary = record.summary()
        self.curves = record.curves()
        self._ranks = [attempt.ranks[0] for attempt in record.attempts]
        self.letter = string.ascii_uppercase[index] if count <= len(string.ascii_uppercase) else str(index + 1)
        self.label = f"{self.letter}: {self.summary['name']}"
        self.colour = _COLOURS[index] if index < len(_COLOURS) else f"hsl({index * 137 % 360}, 55%, 45%)"
        self.job = whole(self.summary)
        self.findings: list[dict[str, Any]] = []
        self.left_out, seen = Counter[str](), Counter[str]()
        for found in self.job["findings"]:
            seen[found["code"]] += 1
            if seen[found["code"]] <= max(_MOST_OF_A_CODE // count, 1):
                self.findings.append(found)
            else:
                self.left_out[found["code"]] += 1

    def timeline(self) -> list[tuple[float, RankTotals]]:
        """The lowest rank of each attempt, after the seconds that earlier attempts ran."""
        offsets = itertools.accumulate((rank.wall for rank in self._ranks), initial=0.0)
        return list(zip(offsets, self._ranks, strict=False))

    @property
    def tone(self) -> str:
        severities = {found["severity"] for found in standing(self.job["findings"])}
        if self.job["death"] or self.job["stalled"] or "error" in severities:
            return "error"
        if "warning" in severities:
            return "warning"
        return "healthy" if self.job["verdict"].endswith("healthy.") else "info"
