"""What the ladder knows of an out-of-memory error, and of a remedy."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from observatory.core.events import DeviceMemory

UNAFFECTED = "The weights are unaffected."


@dataclass(frozen=True)
class Failure:
    phase: str  # data, forward, backward, clipping, optimizer or evaluate; in a pipeline move, call or vae
    on_host: bool
    requested: int | None
    memory: DeviceMemory | None  # when the allocation failed. `reserved` is None unless the error says.
    elements: int = 0  # of the batch
    gradients: int = 0  # bytes
    rows: int = 0

    @property
    def shortfall(self) -> int | None:
        """What the device lacked for the allocation that failed. None if it was not full, or that is not known."""
        memory = self.memory
        if self.on_host or not (memory and memory.capacity and self.requested):
            return None
        return max(memory.allocated + self.requested - memory.capacity, 0) or None

    @property
    def is_fragmentation(self) -> bool:
        """The allocator held enough unused bytes, but in pieces."""
        memory = self.memory
        if self.on_host or not (memory and memory.reserved and self.requested):
            return False
        unused = memory.reserved - memory.allocated
        return unused >= self.requested and unused > 0.1 * memory.reserved


@dataclass(frozen=True)
class Gauges:
    """How remedies see memory."""

    used: Callable[[], int]  # where the model computes
    host_room: Callable[[], int]


class Remedy:
    switch: ClassVar[str]
    label: ClassVar[str]
    exact: ClassVar[bool]  # whether the results are those of a larger device, bit for bit
    helps_in: ClassVar[tuple[str, ...]] = ("forward", "backward")

    def __init_subclass__(cls) -> None:
        if not isinstance(vars(cls).get("exact"), bool):
            raise TypeError(f"{cls.__name__} must set `exact`. A remedy does not inherit it.")

    def __init__(self, gauges: Gauges) -> None:
        self.gauges = gauges
        self.seconds = 0.0  # spent on the remedy itself, so far
        self.saved_bytes = 0  # in the latest micro-batch or step

    def obstacle(self, failure: Failure) -> str | None:
        """Why this remedy cannot be taken now."""
        raise NotImplementedError

    def engage(self) -> None:
        pass

    def lift(self) -> None:
        pass

    def resting_bytes(self) -> int:
        """What comes back to the device between steps when this remedy is lifted."""
        return 0

    def micro_batch(self) -> contextlib.AbstractContextManager[object]:
        """Spans one forward and backward pass."""
        return contextlib.nullcontext()

    def caveat(self) -> str | None:
        """Why it is inexact, or a limit on its exactness that applies to this model."""
        return None

    def describe(self) -> str:
        return self.label
