"""`observatory report --fail-on`."""

from observatory.core.findings import SEVERITIES
from observatory.detectors.summary import Summary
from observatory.report.job import standing, whole

LEVELS = SEVERITIES[1:]


def failures(summary: Summary, level: str) -> list[str]:
    """Why the job does not pass. A death fails at any level, though it may have left no finding."""
    failing = [severity for severity in LEVELS if level in (severity, LEVELS[0])]
    codes = [found["code"] for found in standing(whole(summary)["findings"]) if found["severity"] in failing]
    died = "the run failed" if summary["status"] == "failed" else "the run was killed"
    return [died] * bool(summary["death"]) + ["the run is stalled"] * summary["stalled"] + list(dict.fromkeys(codes))
