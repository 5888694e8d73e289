"""The catalog of metrics. Every series also carries the labels `run` and `rank`."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

COMMON_LABELS = ("run", "rank")
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600, 1800)


@dataclass(frozen=True, eq=False)
class Metric:
    name: str
    type: Literal["counter", "gauge", "histogram"]
    unit: str  # UCUM, as OpenTelemetry wants it
    help: str
    labels: tuple[str, ...] = ()


class Point(NamedTuple):
    """An increment of a counter, the value of a gauge, or one observation of a histogram."""

    metric: Metric
    labels: tuple[str, ...]
    value: float
    trace_id: int | None = None  # an observation's exemplar


CATALOG: list[Metric] = []


def _define(name: str, type: Literal["counter", "gauge", "histogram"], unit: str, help: str, *labels: str) -> Metric:
    CATALOG.append(Metric(f"observatory_{name}", type, unit, help, labels))
    return CATALOG[-1]


RUNNING = _define("running", "gauge", "", "1 while the run goes on, 0 once it has ended.")
STEPS = _define("optimizer_steps_total", "counter", "{step}", "Optimizer steps of this run.")
SKIPPED = _define("skipped_updates_total", "counter", "{step}", "Steps whose update was skipped as non-finite.")
GLOBAL_STEP = _define("global_step", "gauge", "{step}", "The last step, counted across resumes.")
PLANNED_STEPS = _define("planned_steps", "gauge", "{step}", "The step at which the run is to end.")
SAMPLES = _define("samples_total", "counter", "{sample}", "Samples trained on.")
TOKENS = _define("tokens_total", "counter", "{token}", "Input tokens trained on, without padding.")
EPOCHS = _define("epochs", "gauge", "{epoch}", "Epochs trained in this run.")
STEP_DURATION = _define("step_duration_seconds", "histogram", "s", "Wall time of a step.")
PHASE_SECONDS = _define("phase_seconds_total", "counter", "s", "Wall time by phase.", "phase")
LOSS = _define("loss", "gauge", "", "The last step's losses, each under the name the model gave it.", "name")
LOGGED = _define("logged", "gauge", "", "The latest of each number that the script has logged.", "name")
SPAN_SECONDS = _define("span_seconds_total", "counter", "s", "Time within each `observatory.span`.", "name")
LEARNING_RATE = _define("learning_rate", "gauge", "", "The first parameter group's learning rate in the last step.")
GRAD_NORM = _define("gradient_norm", "gauge", "", "The last step's gradient norm, before clipping.")
SAMPLE_RATE = _define("samples_per_second", "gauge", "{sample}/s", "Throughput of the latest steps.")
TOKEN_RATE = _define("tokens_per_second", "gauge", "{token}/s", "Throughput of the latest steps, without padding.")
MFU = _define("mfu_ratio", "gauge", "", "Model FLOPs utilization of the last step, where the peak is known.")
EVALUATIONS = _define("evaluations_total", "counter", "{evaluation}", "Calls of evaluate() and predict().")
EVALUATION_DURATION = _define("evaluation_duration_seconds", "gauge", "s", "Wall time of the last evaluation.")
EVALUATION_METRIC = _define("evaluation_metric", "gauge", "", "The last evaluation's metrics.", "name")
CHECKPOINTS = _define("checkpoints_total", "counter", "{checkpoint}", "Checkpoints saved.")
CHECKPOINT_DURATION = _define("checkpoint_duration_seconds", "gauge", "s", "Wall time of the last checkpoint.")
GC_CYCLES = _define(
    "gc_collections_total", "counter", "{collection}", "Garbage collections, by phase.", "generation", "phase"
)
GC_PAUSE = _define("gc_pause_seconds", "histogram", "s", "The pause of each garbage collection.", "generation")
GC_COLLECTED = _define("gc_collected_objects_total", "counter", "{object}", "Objects collected.", "generation")
ALLOCATED = _define("device_memory_allocated_bytes", "gauge", "By", "Held by tensors at the end of the last step.")
RESERVED = _define("device_memory_reserved_bytes", "gauge", "By", "Held by the allocator, its cache included.")
PEAK = _define("device_memory_peak_bytes", "gauge", "By", "The allocator's peak, which Observatory never resets.")
CAPACITY = _define("device_memory_capacity_bytes", "gauge", "By", "Device memory available to this process.")
RETRIES = _define("device_allocation_retries_total", "counter", "{retry}", "Allocations that needed the cache freed.")
OOMS = _define("device_ooms_total", "counter", "{error}", "Out-of-memory errors of the device's allocator.")
HOST_RSS = _define("host_memory_rss_bytes", "gauge", "By", "This process's resident memory.")
HOST_USED = _define("host_memory_used_bytes", "gauge", "By", "Host memory that counts against the tightest limit.")
HOST_LIMIT = _define("host_memory_limit_bytes", "gauge", "By", "The tightest of cgroup, rlimit and RAM.")
GPU_UTILIZATION = _define("gpu_utilization_ratio", "gauge", "", "Share of the time in which a kernel ran.")
GPU_MEMORY_USED = _define("gpu_memory_used_bytes", "gauge", "By", "GPU memory used by all processes.")
GPU_MEMORY_TOTAL = _define("gpu_memory_total_bytes", "gauge", "By", "GPU memory installed.")
GPU_POWER = _define("gpu_power_watts", "gauge", "W", "Power draw.")
GPU_ENERGY = _define("gpu_energy_joules_total", "counter", "J", "Energy used since the run began.")
GPU_TEMPERATURE = _define("gpu_temperature_celsius", "gauge", "Cel", "Temperature of the die.")
GPU_THROTTLED = _define("gpu_throttled", "gauge", "", "1 while this reason throttles the GPU.", "reason")
GPU_CLOCK = _define("gpu_clock_ratio", "gauge", "", "The SM clock, as a share of its maximum.")
PADDING = _define("padding_tokens_total", "counter", "{token}", "Padding tokens in the batches trained on.")
WAIT_SECONDS = _define("wait_seconds_total", "counter", "s", "Time spent waiting for other ranks.")
STALLED = _define("stalled", "gauge", "", "1 while no step has ended for far longer than usual.")
MOVES = _define("moves_total", "counter", "{move}", "Loads, warmups, moves and dispatches.", "kind", "outcome")
MOVE_SECONDS = _define(
    "move_seconds", "gauge", "s", "Time in loads and moves. A gauge: it precedes any scrape.", "kind"
)
MOVE_BYTES = _define("move_bytes", "gauge", "By", "Bytes of the loads and moves so far.", "kind")
PARAMETER_BYTES = _define("parameter_bytes", "gauge", "By", "Parameters on device, host, disk and meta.", "place")
TRANSFER_BYTES = _define("transfer_bytes_total", "counter", "By", "Bytes moved by offload.", "via", "direction")
TRANSFER_SECONDS = _define("transfer_seconds_total", "counter", "s", "Time taken by offload.", "via", "direction")
PIPELINE_CALLS = _define("pipeline_calls_total", "counter", "{call}", "Calls of a watched pipeline.", "outcome")
PIPELINE_DURATION = _define("pipeline_call_duration_seconds", "gauge", "s", "Wall time of the last call.")
DENOISING_STEPS = _define("denoising_steps_total", "counter", "{step}", "Denoising steps of watched pipelines.")
COMPONENT_SECONDS = _define("component_seconds_total", "counter", "s", "Time in a pipeline's components.", "component")
COMPONENT_PEAK = _define("component_peak_bytes", "gauge", "By", "Device memory while a component ran.", "component")
FINDINGS = _define("findings_total", "counter", "{finding}", "Findings reported.", "code", "severity")
DROPPED = _define("dropped_events_total", "counter", "{event}", "Events lost to a full queue, disk or exporter.")
HEARTBEAT = _define("heartbeat_timestamp_seconds", "gauge", "s", "Unix time of the run's last heartbeat.")
WALL_SECONDS = _define("wall_seconds_total", "counter", "s", "Wall time so far. It advances with the steps' counters.")

# Findings whose series start at 0, so that increase() sees the first one.
ALERTED = ("nonfinite-loss", "oom-recovered")
# What every rank exports, whatever `rank_stride` is: enough for totals and for the alerts.
CORE = frozenset(
    {RUNNING, STEPS, SAMPLES, TOKENS, WAIT_SECONDS, STALLED, ALLOCATED, CAPACITY, HOST_USED, HOST_LIMIT, FINDINGS}
    | {HEARTBEAT, WALL_SECONDS}
)
