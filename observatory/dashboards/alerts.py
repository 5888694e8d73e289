"""Prometheus alert rules. All but that of logged numbers need only the core metrics, which every rank exports."""

from typing import Any, NamedTuple

from observatory.core import metrics as m
from observatory.dashboards.faults import OF_CHECKPOINTS, OF_DATA, OF_UPDATES
from observatory.dashboards.queries import SILENT_AFTER, live, rate, rose

_LIVE = live(chosen="")
_WAITING = rate(m.WAIT_SECONDS, "5m", chosen="")
_SILENCE = f"time() - {m.HEARTBEAT.name}"


class Alert(NamedTuple):
    name: str
    query: str
    lasting: str
    severity: str
    summary: str
    what_to_do: str


def _found(codes: str) -> str:
    return f'{m.FINDINGS.name}{{code=~"{codes}"}}'


def _newly_found(codes: str) -> str:
    """By code, so that the alert names it. At `info`, a script may mean what it does."""
    series = f'{m.FINDINGS.name}{{code=~"{codes}", severity!="info"}}'
    return f"max by (run, code) {rose(series, '10m')}"


def _runs_out(used: m.Metric, limit: m.Metric) -> str:
    in_an_hour = f"predict_linear({used.name}[30m], 3600) > {limit.name} and {used.name} > 0.7 * {limit.name}"
    return f"({used.name} > 0.95 * {limit.name} or ({in_an_hour})) and {_LIVE}"


ALERTS = (
    Alert(
        "ObservatoryStalled",
        f"max by (run) ({m.STALLED.name} and {_LIVE}) == 1",
        "2m",
        "critical",
        "Run {{ $labels.run }} has stopped making steps.",
        "`observatory report` on the run's folder shows each thread's stack. Among ranks, look for the one that is not "
        "in a collective. If it does not move again, end the job and resume from its last checkpoint.",
    ),
    Alert(
        "ObservatorySilent",
        f"max by (run) ({m.RUNNING.name} == 1 and {_SILENCE} > {SILENT_AFTER} < 3600) "
        f"unless on (run) {_SILENCE} <= {SILENT_AFTER}",
        "0m",
        "critical",
        "Run {{ $labels.run }} has stopped reporting, and has not ended.",
        "It was killed, its node is down, or it cannot export. `observatory report` on the run's folder says where it "
        "was last, and whether memory was short. If it is dead, resume from its last checkpoint.",
    ),
    Alert(
        "ObservatoryNonFiniteLoss",
        f"max by (run) {rose(_found('nonfinite-loss|nonfinite-weights'), '10m')}",
        "0m",
        "warning",
        "Run {{ $labels.run }} had a NaN or infinite loss.",
        "The report says at which step, and whether the update was skipped. A single one is harmless. If they recur, "
        "look for bad rows at that step, or resume with a lower learning rate.",
    ),
    Alert(
        "ObservatoryMemoryRunningOut",
        f"max by (run, rank) (({_runs_out(m.HOST_USED, m.HOST_LIMIT)}) or ({_runs_out(m.ALLOCATED, m.CAPACITY)}))",
        "5m",
        "critical",
        "Rank {{ $labels.rank }} of run {{ $labels.run }} is nearly out of memory, or will be within an hour.",
        "Look for `memory-leak` in the report. The host's limit kills without an error, so make sure of a recent "
        "checkpoint, then use fewer loader workers or raise the job's limit.",
    ),
    Alert(
        "ObservatoryRepeatedOom",
        f"max by (run) (increase({_found('oom-recovered')}[30m]) >= 3 or {rose(_found('oom-fatal'), '10m')})",
        "0m",
        "warning",
        "Run {{ $labels.run }} keeps running out of memory.",
        "Each retry costs a step. The finding names a batch size and an accumulation that fit: resume with those. "
        "Check also whether another process shares the device.",
    ),
    Alert(
        "ObservatoryStraggler",
        f"{_WAITING} < on (run) group_left () 0.25 * (quantile by (run) (0.9, {_WAITING}) > 0.2)",
        "10m",
        "warning",
        "The ranks of run {{ $labels.run }} wait for rank {{ $labels.rank }}.",
        "The report names the phase in which that rank is slow. For `data`, check its storage and CPUs. For `forward` "
        "or `backward`, check its GPU for throttling, or take its node out of the job.",
    ),
    Alert(
        "ObservatoryStepsOffPlan",
        f"max by (run) {rose(_found('steps-off-plan|dataset-length-wrong|batch-size-restart'), '10m')}",
        "0m",
        "warning",
        "Run {{ $labels.run }} does not take the steps that its arguments promise.",
        "The report gives the planned and the real count. Correct the dataset's __len__, or set max_steps, before you "
        "use the model: its learning-rate schedule did not fit the run.",
    ),
    Alert(
        "ObservatoryDiverged",
        _newly_found("training-diverged"),
        "0m",
        "critical",
        "Run {{ $labels.run }} has diverged.",
        "The report says from which step. Resume from a checkpoint before it, with a lower learning rate or without "
        "the rows of that step.",
    ),
    Alert(
        "ObservatoryWrongData",
        _newly_found(OF_DATA),
        "0m",
        "warning",
        "Run {{ $labels.run }} trains on other rows or labels than were meant: {{ $labels.code }}.",
        "The loss need not show it. The report has the evidence and the change to make. Unless it says that the fault "
        "was corrected, stop the run, make the change and start again.",
    ),
    Alert(
        "ObservatoryWrongUpdates",
        _newly_found(OF_UPDATES),
        "0m",
        "warning",
        "The weights of run {{ $labels.run }} are not updated as was meant: {{ $labels.code }}.",
        "The report names the parameters, and says whether the fault was corrected. If not, the steps so far have not "
        "trained them rightly: make the change that it names, and start again.",
    ),
    Alert(
        "ObservatoryCheckpointAtRisk",
        _newly_found(OF_CHECKPOINTS),
        "0m",
        "warning",
        "Run {{ $labels.run }} may save, keep or load the wrong weights: {{ $labels.code }}.",
        "Read the finding in the report while the job still runs: what a checkpoint lacks is lost when it ends.",
    ),
    Alert(
        "ObservatoryLoggedNotFinite",
        f"count by (run, name) ({m.LOGGED.name} * 0 != 0 and ignoring (name) {_LIVE})",  # 0 * infinity is NaN
        "10m",
        "warning",
        "The number {{ $labels.name }} that run {{ $labels.run }} logs has been NaN or infinite for 10 minutes.",
        "The page of `observatory report --html` shows the step at which its curve ends, beside the findings.",
    ),
)


def rules() -> dict[str, Any]:
    listed = [
        {
            "alert": alert.name,
            "expr": alert.query,
            "for": alert.lasting,
            "labels": {"severity": alert.severity},
            "annotations": {"summary": alert.summary, "description": alert.what_to_do},
        }
        for alert in ALERTS
    ]
    return {"groups": [{"name": "observatory", "rules": listed}]}
