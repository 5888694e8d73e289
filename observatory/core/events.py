"""What probes measure. A field that was not measured is None."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from observatory.core.findings import Finding

PHASES = ("data", "forward", "backward", "optimizer", "gc", "log", "evaluate", "save", "recovery", "other")
WAITING_PHASES = ("data", "forward", "backward")  # in which a rank can wait for the others


@dataclass(frozen=True)
class RunInfo:
    id: str
    name: str
    kind: str  # train, evaluate, predict, pipeline, or load for what precedes any of them
    started: float  # seconds since the Unix epoch; all other times count from here
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    device: str = "cpu"
    mode: str = "fix"
    versions: dict[str, str] = field(default_factory=dict)
    checks: dict[str, str] | None = None  # what is checked, and by which part. Older records do not say.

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
    """A stretch of a run. Intervals follow each other without a gap, so their phases add up to the wall time."""

    kind: str  # step, evaluate, predict, save, or between for what belongs to none of them
    step: int
    start: float = 0.0
    seconds: dict[str, float] = field(default_factory=dict)
    samples: int | None = None
    tokens: int | None = None
    padding: int | None = None
    epochs: float | None = None  # of this run so far
    loss: float | None = None
    learning_rate: float | None = None
    grad_norm: float | None = None
    mfu: float | None = None
    skipped: bool = False
    values: dict[str, float] = field(default_factory=dict)  # a step's other losses, or an evaluation's metrics
    memory: DeviceMemory | None = None
    gc: Sequence[GcTotal] = ()
    traffic: Sequence[Traffic] = ()
    waited: dict[str, float] = field(default_factory=dict)  # the part of `seconds` spent waiting for other ranks
    count: int = 1  # a reader merges steps: amounts are then sums, and the other numbers are the last step's
    # The detail below feeds spans and histograms, and is not recorded.
    phases: Sequence[str] = ()  # in turn
    lengths: Sequence[float] = ()  # of those, in seconds
    pauses: Sequence[GcPause] = ()
    trace_id: int | None = None  # set if it was chosen to become a trace
    duration: float = field(init=False)

    def __post_init__(self) -> None:
        self.duration = sum(self.seconds.values())

    @property
    def segments(self) -> list[Segment]:
        return list(map(Segment, self.phases, itertools.accumulate(self.lengths, initial=self.start), self.lengths))


@dataclass(frozen=True)
class Reading:
    """What the background thread reads on its own clock. It is also the sign that a run is alive."""

    at: float
    host: HostMemory | None = None
    gpu: dict[str, float] = field(default_factory=dict)
    throttled: dict[str, bool] = field(default_factory=dict)
    dropped: int = 0  # events that were lost, so far
    phase: str | None = None
    stalled: bool = False


@dataclass(frozen=True)
class Move:
    """A load, an allocator warmup, a move or a dispatch."""

    kind: str
    what: str
    source: str
    target: str
    bytes: int | None
    began: float  # seconds since the Unix epoch, since it may precede its run
    seconds: float
    outcome: str  # ok, oom or error
    line: str  # the user's
    traced: bool = False  # by the run that first held it


@dataclass(frozen=True)
class Placement:
    """Where a model's parameters are, and what training them takes."""

    what: str
    places: dict[str, int]  # bytes on each device, and on "host", "disk" and "meta"
    gradients: int
    optimizer_state: int | None = None
    capacity: int | None = None


class ComponentUse(NamedTuple):
    calls: int
    seconds: float
    peak: int | None


@dataclass(frozen=True)
class PipelineCall:
    """It lies within the run's intervals, and adds nothing to their time."""

    pipeline: str
    start: float
    seconds: float
    steps: int
    outcome: str  # ok, oom or error
    components: dict[str, ComponentUse]
    traffic: Sequence[Traffic]
    step: int | None = None  # of the training run that made the call
    segments: list[Segment] = field(default_factory=list)  # for spans, and not recorded


@dataclass(frozen=True)
class Plan:
    first_step: int
    last_step: int


@dataclass(frozen=True)
class RunEnd:
    at: float
    status: str  # finished, failed, or killed by a signal that could be heard
    error: str | None = None  # its type and line; its message could quote a sample
    epochs: float | None = None
    phase: str | None = None  # in which it failed


Event = Interval | Reading | Plan | Move | Placement | PipelineCall | Finding | RunEnd
