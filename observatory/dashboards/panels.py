"""What each dashboard shows."""

from dataclasses import dataclass, field, replace

from observatory.core import metrics as m
from observatory.core.metrics import Metric
from observatory.dashboards.faults import OF_CHECKPOINTS, OF_DATA, OF_UPDATES
from observatory.dashboards.queries import by, last, live, mean, of, progressing, quantile, rate

_UNITS = {"s": "s", "By": "bytes", "W": "watt", "J": "joule", "Cel": "celsius"}


@dataclass(frozen=True)
class Panel:
    title: str
    description: str
    unit: str
    queries: dict[str, str]  # by legend
    kind: str = "timeseries"  # or stat, or bargauge
    stacked: bool = False
    exemplars: bool = False
    bad_from: float | None = None  # the value from which a stat is red
    states: dict[int, tuple[str, str]] = field(default_factory=dict)  # the text and the colour of a value


Rows = dict[str, list[Panel]]


def unit_of(metric: Metric) -> str:
    return "percentunit" if metric.name.endswith("_ratio") else _UNITS.get(metric.unit, "short")


def _legend(labels: str) -> str:
    return " ".join(f"{{{{{label}}}}}" for label in labels.split(", "))


def plain(title: str, metric: Metric, operation: str = "max", extra: str = "", kind: str = "timeseries") -> Panel:
    """A metric as it is, with the catalog's unit and help."""
    labels = ", ".join(filter(None, ("run", *metric.labels, extra)))
    query = by(operation, labels, of(metric) if kind == "timeseries" else last(metric))
    return Panel(title, metric.help, unit_of(metric), {_legend(labels): query}, kind)


def per_second(title: str, metric: Metric, unit: str, operation: str = "sum", extra: str = "") -> Panel:
    labels = ", ".join(filter(None, ("run", *metric.labels, extra)))
    queries = {_legend(labels): by(operation, labels, rate(metric))}
    return Panel(
        title, f"{metric.help} As a rate, over the latest steps or calls.", unit, queries, stacked=bool(metric.labels)
    )


def together(title: str, description: str, **metrics: Metric) -> Panel:
    """Of the fullest rank, against the tightest limit."""
    limits = (m.CAPACITY, m.HOST_LIMIT, m.GPU_MEMORY_TOTAL)
    queries = {
        f"{{{{run}}}} {n}": by("min" if metric in limits else "max", "run", of(metric)) for n, metric in metrics.items()
    }
    return Panel(title, description, unit_of(next(iter(metrics.values()))), queries)


def _stat(title: str, description: str, query: str, unit: str = "short", bad_from: float | None = None) -> Panel:
    return Panel(title, description, unit, {"{{run}}": query}, "stat", bad_from=bad_from)


def _findings(title: str, codes: str) -> Panel:
    query = by("max", "run, code", last(m.FINDINGS, f'code=~"{codes}"'))
    return Panel(
        title,
        "How often each was reported. `observatory report` has the evidence.",
        "short",
        {"{{run}} {{code}}": query},
        "bargauge",
    )


def _count(labels: str) -> str:
    counted = by("sum", "run", by("max", "run, code", last(m.FINDINGS, labels)))
    return f"{counted} or 0 * {by('max', 'run', last(m.RUNNING))}"


def _faults(title: str, description: str, codes: str) -> Panel:
    return _stat(
        title, f'{description} "Findings" names them.', _count(f'code=~"{codes}", severity!="info"'), bad_from=1
    )


_FULLEST = " or ".join(
    f'label_replace({of(used)} / {of(limit)} and {live()}, "memory", "{name}", "", "")'
    for name, used, limit in (("device", m.ALLOCATED, m.CAPACITY), ("host", m.HOST_USED, m.HOST_LIMIT))
)
_STATES = {0: ("ended", "blue"), 1: ("running", "green"), 2: ("stalled", "red"), 3: ("silent", "orange")}
# With no rank alive, the process with the last heartbeat decides: it either reported its end or did not.
_STATE = " or ".join(
    by("max", "run", query)
    for query in (
        f"{live()} + {of(m.STALLED)} or {live()}",
        f"3 * {last(m.RUNNING)} and topk by (run) (1, {last(m.HEARTBEAT)})",
    )
)
_PACE = (
    f"(rate({of(m.WALL_SECONDS)}[1h]) / (rate({of(m.STEPS)}[1h]) > 0) or {of(m.WALL_SECONDS)} / ({of(m.STEPS)} > 0))"
)

HEALTH = [
    Panel(
        "State",
        "A silent run has died, cannot be reached, or exited before its end was scraped.",
        "short",
        {"{{run}}": _STATE},
        "stat",
        states=_STATES,
    ),
    _stat("Errors", "Findings that ended the run, or spoil its result.", _count('severity="error"'), bad_from=1),
    _stat("Warnings", "Faults that were corrected, or that cost time.", _count('severity="warning"'), bad_from=1),
    _stat("Fullest memory", "Of any device or host, between steps.", by("max", "run", _FULLEST), "percentunit", 0.9),
]

DASHBOARDS: dict[tuple[str, str], Rows] = {
    ("overview", "Run overview"): {
        "Is it healthy?": [
            *HEALTH,
            _stat(
                "Progress",
                "The step, of the planned steps.",
                by("min", "run", f"{last(m.GLOBAL_STEP)} / {last(m.PLANNED_STEPS)}"),
                "percentunit",
            ),
            _stat(
                "Time left",
                "At the pace of the last hour, evaluations and checkpoints included.",
                by("max", "run", f"({of(m.PLANNED_STEPS)} - {of(m.GLOBAL_STEP)}) * {_PACE} and {progressing()}"),
                "s",
            ),
        ],
        "Does it learn what was meant?": [
            _faults("Data faults", "Rows or labels that teach something else.", OF_DATA),
            _faults("Update faults", "Weights that do not change as they should.", OF_UPDATES),
            _faults("Checkpoint faults", "The wrong weights may be saved, kept or loaded.", OF_CHECKPOINTS),
            _faults(
                "Loss faults",
                "Spikes, divergence, and what is not finite.",
                "loss-spike|training-diverged|nonfinite-.*",
            ),
        ],
        "Learning": [
            plain("Loss", m.LOSS, "avg"),
            plain("Gradient norm", m.GRAD_NORM),
            plain("Learning rate", m.LEARNING_RATE),
            plain("Evaluation", m.EVALUATION_METRIC),
            plain("Skipped updates", m.SKIPPED),
            _findings("Findings", ".+"),
        ],
        "Your own numbers": [
            plain("Logged by the script", m.LOGGED, "avg"),
            # Spans may nest, so they are not stacked.
            replace(per_second("Time in spans", m.SPAN_SECONDS, "percentunit", "avg"), stacked=False),
        ],
        "Speed": [
            Panel(
                "Step time",
                "A dot is one step: follow it to its trace. The percentiles are only as fine as the histogram.",
                "s",
                {
                    "{{run}} median": quantile(0.5, m.STEP_DURATION),
                    "{{run}} 99th percentile": quantile(0.99, m.STEP_DURATION),
                    "{{run}} mean": by("avg", "run", mean(m.STEP_DURATION)),
                },
                exemplars=True,
            ),
            per_second("Where the time goes", m.PHASE_SECONDS, "percentunit", "avg"),
            per_second("Samples a second", m.SAMPLES, "short"),
            Panel(
                "Tokens a second",
                "Padding costs compute, and adds nothing to the loss.",
                "short",
                {
                    "{{run}} tokens": by("sum", "run", rate(m.TOKENS)),
                    "{{run}} padding": by("sum", "run", rate(m.PADDING)),
                },
                stacked=True,
            ),
            plain("MFU", m.MFU, "avg"),
            together(
                "Evaluation and checkpoint time",
                "Of the last one.",
                evaluation=m.EVALUATION_DURATION,
                checkpoint=m.CHECKPOINT_DURATION,
            ),
        ],
    },
    ("memory", "Memory and remedies"): {
        "Is it healthy?": HEALTH,
        "Memory": [
            together(
                "Device memory",
                "Reserved bytes are cache, and no pressure.",
                allocated=m.ALLOCATED,
                reserved=m.RESERVED,
                peak=m.PEAK,
                capacity=m.CAPACITY,
            ),
            together(
                "Host memory",
                "A cgroup's limit kills without an error.",
                used=m.HOST_USED,
                rss=m.HOST_RSS,
                limit=m.HOST_LIMIT,
            ),
            together("GPU memory of all processes", "From NVML.", used=m.GPU_MEMORY_USED, total=m.GPU_MEMORY_TOTAL),
        ],
        "Remedies": [
            together("Failed allocations", "A retry had to free the cache first.", errors=m.OOMS, retries=m.RETRIES),
            _findings("Remedies", "oom-.*|memory-.*|remedy-.*|offload-.*"),
            per_second("Time in transfers", m.TRANSFER_SECONDS, "percentunit", "avg"),
        ],
        "Garbage collection": [
            per_second("Collections a second", m.GC_CYCLES, "short", "avg"),
            Panel("Pauses", m.GC_PAUSE.help, "s", {"{{run}} 99th percentile": quantile(0.99, m.GC_PAUSE)}),
            plain("Dropped events", m.DROPPED, "sum"),
        ],
    },
    ("ranks", "Ranks"): {
        "Is it healthy?": [
            *HEALTH,
            _stat("Ranks running", "Those that still report.", by("sum", "run", live())),
            _stat(
                "Waiting",
                "The mean share of time in which ranks wait for each other.",
                by("avg", "run", f"{rate(m.WAIT_SECONDS)} and {live()}"),
                "percentunit",
                0.25,
            ),
        ],
        "Who is slow?": [
            Panel(
                "Ranks that wait least",
                "The others wait for the lowest.",
                "percentunit",
                {"{{run}} {{rank}}": f"bottomk(10, {rate(m.WAIT_SECONDS)})"},
            ),
            Panel(
                "Step time",
                "It is alike on all ranks, since they wait for each other.",
                "s",
                {"{{run}} {{rank}}": f"topk(10, {mean(m.STEP_DURATION)})"},
            ),
            Panel(
                "Time by phase",
                "The ten largest, waiting included.",
                "percentunit",
                {"{{run}} {{rank}} {{phase}}": f"topk(10, {rate(m.PHASE_SECONDS)})"},
            ),
        ],
        "GPUs": [
            plain("Utilization", m.GPU_UTILIZATION, extra="rank"),
            plain("Clock", m.GPU_CLOCK, extra="rank"),
            plain("Throttled GPUs", m.GPU_THROTTLED, "sum"),
            plain("Temperature", m.GPU_TEMPERATURE, extra="rank"),
            plain("Power", m.GPU_POWER, "sum"),
            plain("Energy", m.GPU_ENERGY, "sum"),
        ],
    },
    ("loading", "Loading and pipelines"): {
        "Is it healthy?": HEALTH,
        "Loading": [
            plain("Loads, warmups and moves", m.MOVES, kind="bargauge"),
            plain("Time in loads and moves", m.MOVE_SECONDS, kind="bargauge"),
            plain("Bytes loaded and moved", m.MOVE_BYTES, kind="bargauge"),
            plain("Where the parameters are", m.PARAMETER_BYTES, kind="bargauge"),
            per_second("Offload traffic", m.TRANSFER_BYTES, "Bps"),
        ],
        "Pipelines": [
            plain("Calls", m.PIPELINE_CALLS, "sum"),
            plain("Time of a call", m.PIPELINE_DURATION),
            per_second("Denoising steps a second", m.DENOISING_STEPS, "short"),
            per_second("Time by component", m.COMPONENT_SECONDS, "percentunit", "avg"),
            plain("Peak by component", m.COMPONENT_PEAK, kind="bargauge"),
        ],
    },
}
