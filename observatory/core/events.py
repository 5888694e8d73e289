"""What probes measure. A field that was not measured is None."""

from dataclasses import dataclass, field
from typing import NamedTuple

from observatory.core.findings import Finding

PHASES = ("data", "forward", "backward", "optimizer", "gc", "log", "evaluate", "save", "recovery", "other")


@dataclass(frozen=True)
class RunInfo:
    id: str
    name: str
    kind: str  # train, evaluate or predict
    started: float  # seconds since the Unix epoch; all other times count from here
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    device: str = "cpu"
    mode: str = "fix"
    versions: dict[str, str] = field(default_factory=dict)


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


@dataclass(slots=True)
class Interval:
    """A stretch of a run. Intervals follow each other without a gap, so their phases add up to the wall time."""

    kind: str  # step, evaluate, predict, save, or between for what belongs to none of them
    step: int
    start: float = 0.0
    seconds: dict[str, float] = field(default_factory=dict)
    samples: int | None = None
    tokens: int | None = None
    epochs: float | None = None  # of this run so far
    loss: float | None = None
    learning_rate: float | None = None
    grad_norm: float | None = None
    mfu: float | None = None
    skipped: bool = False
    values: dict[str, float] = field(default_factory=dict)  # a step's other losses, or an evaluation's metrics
    memory: DeviceMemory | None = None
    gc: list[GcTotal] = field(default_factory=list)
    # The detail below feeds spans and histograms, and is not recorded.
    segments: list[Segment] = field(default_factory=list)
    pauses: list[GcPause] = field(default_factory=list)

    @property
    def duration(self) -> float:
        return sum(self.seconds.values())


@dataclass(frozen=True)
class Reading:
    """What the background thread reads on its own clock. It is also the sign that a run is alive."""

    at: float
    host: HostMemory | None = None
    gpu: dict[str, float] = field(default_factory=dict)
    throttled: dict[str, bool] = field(default_factory=dict)
    dropped: int = 0  # intervals that found the queue full, so far


@dataclass(frozen=True)
class Plan:
    first_step: int
    last_step: int


@dataclass(frozen=True)
class RunEnd:
    at: float
    status: str  # finished or failed
    error: str | None = None  # its type and line; its message could quote a sample
    epochs: float | None = None


Event = Interval | Reading | Plan | Finding | RunEnd
