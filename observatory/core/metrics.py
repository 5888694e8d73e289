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
EPOCHS = _define("epochs", "gauge", "{epoch}", "Passes over the data in this run.")
STEP_DURATION = _define("step_duration_seconds", "histogram", "s", "Wall time of a step.")
PHASE_SECONDS = _define("phase_seconds_total", "counter", "s", "Wall time by phase.", "phase")
LOSS = _define("loss", "gauge", "", "The last step's losses, each under the name the model gave it.", "name")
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
    "gc_collections_total", "counter", "{collection}", "Collections, by the phase interrupted.", "generation", "phase"
)
GC_PAUSE = _define("gc_pause_seconds", "histogram", "s", "The pause of each collection.", "generation")
GC_COLLECTED = _define("gc_collected_objects_total", "counter", "{object}", "Objects collected.", "generation")
ALLOCATED = _define("device_memory_allocated_bytes", "gauge", "By", "Held by tensors at the end of the last step.")
RESERVED = _define("device_memory_reserved_bytes", "gauge", "By", "Held by the allocator, its cache included.")
PEAK = _define("device_memory_peak_bytes", "gauge", "By", "The allocator's peak, which Observatory never resets.")
CAPACITY = _define("device_memory_capacity_bytes", "gauge", "By", "What this process can have, given the others.")
RETRIES = _define("device_allocation_retries_total", "counter", "{retry}", "Allocations that needed the cache freed.")
OOMS = _define("device_ooms_total", "counter", "{error}", "Out-of-memory errors of the device's allocator.")
HOST_RSS = _define("host_memory_rss_bytes", "gauge", "By", "This process's resident memory.")
HOST_USED = _define("host_memory_used_bytes", "gauge", "By", "What counts against the tightest limit.")
HOST_LIMIT = _define("host_memory_limit_bytes", "gauge", "By", "The tightest of cgroup, rlimit and RAM.")
GPU_UTILIZATION = _define("gpu_utilization_ratio", "gauge", "", "Share of the time in which a kernel ran.")
GPU_MEMORY_USED = _define("gpu_memory_used_bytes", "gauge", "By", "GPU memory used by all processes.")
GPU_MEMORY_TOTAL = _define("gpu_memory_total_bytes", "gauge", "By", "GPU memory installed.")
GPU_POWER = _define("gpu_power_watts", "gauge", "W", "Power draw.")
GPU_ENERGY = _define("gpu_energy_joules_total", "counter", "J", "Energy used since the run began.")
GPU_TEMPERATURE = _define("gpu_temperature_celsius", "gauge", "Cel", "Temperature of the die.")
GPU_THROTTLED = _define("gpu_throttled", "gauge", "", "1 while this reason holds the clocks down.", "reason")
FINDINGS = _define("findings_total", "counter", "{finding}", "Findings.", "code", "severity")
DROPPED = _define("dropped_events_total", "counter", "{event}", "Intervals lost because the queue was full.")
