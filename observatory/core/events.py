"""The events that detectors and sinks get. A field that was not measured is None."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from observatory.core.findings import Finding

PHASES = ("data", "forward", "backward", "optimizer", "gc", "log", "evaluate", "save", "recovery", "other")
WAITING_PHASES = ("data", "forward", "backward")  # in which a rank can wait for the others


@dataclass(frozen=True)
class RunInfo:
    """The first event of a run: one call of `train()`, `evaluate()` or `predict()`, or a watched pipeline.

    Attributes:
        id: The name of the record's folder, the same on all ranks.
        name: The `run` label of its metrics.
        kind: `"train"`, `"evaluate"`, `"predict"`, `"pipeline"`, or `"load"` for what precedes any of them.
        started: Seconds since the Unix epoch. The times of other events count from here.
        rank: This process's global rank.
        local_rank: Its rank on this node.
        world_size: The number of ranks.
        device: Such as `"cuda:0"`.
        mode: The setting `mode`.
        versions: Of Observatory and the libraries that it hooks.
        checks: What is checked, and by which plugin. None in a record that does not say.
        arguments: `TrainingArguments`, or what is known of another loop's, as a JSON object. Secrets are `"***"`.

    Example:
        ```python
        if isinstance(event, RunInfo) and event.rank == 0:
            print(f"{event.name} started on {event.device}")
        ```
    """

    id: str
    name: str
    kind: str
    started: float
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    device: str = "cpu"
    mode: str = "fix"
    versions: dict[str, str] = field(default_factory=dict)
    checks: dict[str, str] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def is_evaluation(self) -> bool:
        return self.kind in ("evaluate", "predict")


class Segment(NamedTuple):
    phase: str
    start: float
    seconds: float


class GcPause(NamedTuple):
    generation: int
    phase: str  # the one it interrupted
    start: float
    seconds: float
    collected: int


class GcTotal(NamedTuple):
    generation: int
    phase: str
    cycles: int
    seconds: float
    collected: int


class DeviceMemory(NamedTuple):
    allocated: int
    reserved: int | None = None
    peak: int | None = None
    capacity: int | None = None
    retries: int | None = None
    ooms: int | None = None


class HostMemory(NamedTuple):
    rss: int
    used: int  # what counts against the limit, without reclaimable page cache
    limit: int
    source: str  # cgroup, rlimit, ram or setting


class Traffic(NamedTuple):
    """Frequent transfers between the host and a device, summed."""

    via: str
    direction: str  # onload or offload
    transfers: int
    bytes: int
    seconds: float


@dataclass(slots=True)
class Interval:
    """An optimizer step, an evaluation or a checkpoint save. Intervals have no gaps, so they add up to the wall time.

    A figure that was not measured is None.

    Attributes:
        kind: `"step"`, `"evaluate"`, `"predict"`, `"save"`, or `"between"` for time that belongs to none of them.
        step: The global step, from 1.
        start: Seconds since the run started.
        duration: Its length in seconds.
        seconds: That time by phase, such as `"data"`, `"forward"`, `"backward"` and `"optimizer"`.
        samples: The samples of this rank, over all micro-batches.
        tokens: Their tokens, without padding.
        padding: Their padding tokens.
        epochs: The epochs of this run so far.
        loss: The step's training loss on this rank.
        learning_rate: The step's learning rate.
        grad_norm: The gradient norm before clipping.
        mfu: Model FLOPs utilization, from 0 to 1.
        skipped: Whether the update was skipped.
        values: A step's other losses, or an evaluation's metrics.
        logged: The numbers that the script has logged, with `observatory.log` or through its framework.
        spans: The seconds within `observatory.span`, by name. They overlap the phases.
        memory: The device allocator's figures, in bytes.
        gc: Garbage collections, by generation and phase.
        traffic: Offload transfers between the host and the device.
        waited: The part of `seconds` spent waiting for other ranks.
        span_segments: The last 32 of those spans, each with its name, start and seconds. They are not recorded.
        count: 1, unless a reader of the record has merged steps and summed their amounts.

    Example:
        ```python
        if isinstance(event, Interval) and event.kind == "step":
            print(event.step, event.loss, event.seconds.get("data", 0) / event.duration)
        ```
    """

    kind: str
    step: int
    start: float = 0.0
    seconds: dict[str, float] = field(default_factory=dict)
    samples: int | None = None
    tokens: int | None = None
    padding: int | None = None
    epochs: float | None = None
    loss: float | None = None
    learning_rate: float | None = None
    grad_norm: float | None = None
    mfu: float | None = None
    skipped: bool = False
    values: dict[str, float] = field(default_factory=dict)
    memory: DeviceMemory | None = None
    gc: Sequence[GcTotal] = ()
    traffic: Sequence[Traffic] = ()
    waited: dict[str, float] = field(default_factory=dict)
    count: int = 1
    logged: dict[str, float] = field(default_factory=dict)
    spans: dict[str, float] = field(default_factory=dict)

    phases: Sequence[str] = ()
    lengths: Sequence[float] = ()
    pauses: Sequence[GcPause] = ()
    trace_id: int | None = None
    span_segments: Sequence[Segment] = ()
    duration: float = field(init=False)

    def __post_init__(self) -> None:
        self.duration = sum(self.seconds.values())

    @property
    def segments(self) -> list[Segment]:
        return list(map(Segment, self.phases, itertools.accumulate(self.lengths, initial=self.start), self.lengths))


@dataclass(frozen=True)
class Reading:
    """A sample of the host and the GPU, taken every `sample_interval` seconds. It also shows that a run is alive.

    Attributes:
        at: Seconds since the run started.
        host: Host memory in bytes: `rss`, `used` and `limit`.
        gpu: NVML's figures, such as `"utilization"` and `"power_watts"`. Empty without NVML.
        throttled: For each reason to throttle the GPU, whether it is active.
        dropped: The events lost so far.
        phase: The phase that the run is in.
        stalled: Whether the run has stopped making progress.

    Example:
        ```python
        if isinstance(event, Reading) and event.host:
            print(f"{event.host.used / event.host.limit:.0%} of host memory is in use")
        ```
    """

    at: float
    host: HostMemory | None = None
    gpu: dict[str, float] = field(default_factory=dict)
    throttled: dict[str, bool] = field(default_factory=dict)
    dropped: int = 0
    phase: str | None = None
    stalled: bool = False


@dataclass(frozen=True)
class Move:
    """A model load, an allocator warmup, a move between devices, or a dispatch by accelerate.

    Attributes:
        kind: Which of those it was.
        what: The model's class.
        source: Where the weights were.
        target: Where they went.
        bytes: Their size, if known.
        began: Seconds since the Unix epoch, since it may precede its run.
        seconds: How long it took.
        outcome: `"ok"`, `"oom"` or `"error"`.
        line: The line of your code that asked for it.
        traced: Whether an earlier run has exported its span.

    Example:
        ```python
        if isinstance(event, Move):
            print(f"{event.what} went to {event.target} in {event.seconds:.1f} s")
        ```
    """

    kind: str
    what: str
    source: str
    target: str
    bytes: int | None
    began: float
    seconds: float
    outcome: str
    line: str
    traced: bool = False


@dataclass(frozen=True)
class Placement:
    """Where a model's parameters are, and how much memory training them takes.

    Attributes:
        what: The model's class.
        places: Parameter bytes on each device, and on `"host"`, `"disk"` and `"meta"`.
        gradients: The bytes of its gradients.
        optimizer_state: The bytes of its optimizer state, if known.
        capacity: The bytes that the device has, if known.

    Example:
        ```python
        if isinstance(event, Placement):
            print(event.what, event.places)
        ```
    """

    what: str
    places: dict[str, int]
    gradients: int
    optimizer_state: int | None = None
    capacity: int | None = None


class ComponentUse(NamedTuple):
    calls: int
    seconds: float
    peak: int | None


@dataclass(frozen=True)
class PipelineCall:
    """One call of a diffusers pipeline. It lies within the run's intervals, and adds nothing to their time.

    Attributes:
        pipeline: The pipeline's class.
        start: Seconds since the run started.
        seconds: How long it took.
        steps: Its denoising steps.
        outcome: `"ok"`, `"oom"` or `"error"`.
        components: For each component, its `calls`, `seconds` and `peak` memory.
        traffic: Offload transfers between the host and the device.
        step: The step of the training run that made the call, if any.
        segments: Each component call and denoising step, for spans. They are not recorded.

    Example:
        ```python
        if isinstance(event, PipelineCall):
            print(f"{event.steps} denoising steps in {event.seconds:.1f} s")
        ```
    """

    pipeline: str
    start: float
    seconds: float
    steps: int
    outcome: str
    components: dict[str, ComponentUse]
    traffic: Sequence[Traffic]
    step: int | None = None
    segments: list[Segment] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    """The optimizer steps that a training run is going to take.

    Attributes:
        first_step: 1, or the step after the checkpoint that it resumes from.
        last_step: The step at which it will end.

    Example:
        ```python
        if isinstance(event, Plan):
            print(f"{event.last_step - event.first_step + 1} steps to go")
        ```
    """

    first_step: int
    last_step: int


@dataclass(frozen=True)
class RunEnd:
    """The end of a run. Only reports of sinks that failed to close can follow it.

    Attributes:
        at: Seconds since the run started.
        status: `"finished"`, `"failed"`, or `"killed"` by a signal.
        error: The signal's name, or the exception's type and the innermost line of your own code. Its message is left
            out, since it could quote a sample.
        epochs: The epochs that the run trained.
        phase: The phase in which it failed.

    Example:
        ```python
        if isinstance(event, RunEnd) and event.status != "finished":
            print(f"The run died: {event.error}")
        ```
    """

    at: float
    status: str
    error: str | None = None
    epochs: float | None = None
    phase: str | None = None


Event = RunInfo | Interval | Reading | Plan | Move | Placement | PipelineCall | Finding | RunEnd
"""Any event that a detector or a sink gets. Tell them apart with `isinstance` or `match`.

Example:
    ```python
    def print_losses(events: list[observatory.Event]) -> None:
        for event in events:
            if isinstance(event, observatory.Interval) and event.kind == "step":
                print(event.step, event.loss)


    callback = observatory.ObservatoryCallback(sinks=print_losses)
    ```
"""
