"""One way to need less memory."""

import contextlib
from typing import ClassVar

from observatory.core.text import size
from observatory.memory.failure import Failure
from observatory.memory.gauges import Gauges

UNAFFECTED = "The weights are unaffected."
ALREADY_ON = "it is already on"
HOST_IS_FULL = "it is the host that ran out of memory"


class Remedy:
    """A `RemedyStack` engages one after an out-of-memory error, and lifts it when there is room again."""

    switch: ClassVar[str]  # the name by which the `disable` setting turns it off
    label: ClassVar[str]  # how a finding names it
    exact: ClassVar[bool]  # whether the results are those of a larger device, bit for bit
    helps_in: ClassVar[tuple[str, ...]] = ("forward", "backward")  # the phases whose failure it can cure

    def __init_subclass__(cls) -> None:
        if not isinstance(vars(cls).get("exact"), bool):
            raise TypeError(f"{cls.__name__} must set `exact`. A remedy does not inherit it.")

    def __init__(self, gauges: Gauges) -> None:
        self.gauges = gauges
        self.seconds = 0.0  # spent on the remedy itself, so far
        self.saved_bytes = 0  # in the latest micro-batch or step

    def obstacle(self, failure: Failure) -> str | None:
        """Why this remedy cannot cure this failure, or None if it may."""
        raise NotImplementedError

    def engage(self) -> None:
        """Turns it on. A remedy with several levels is engaged once for each."""

    def lift(self) -> None:
        """Undoes the last `engage`."""

    def resting_bytes(self) -> int:
        """The bytes that come back to the device between steps when this remedy is lifted."""
        return 0

    def micro_batch(self) -> contextlib.AbstractContextManager[object]:
        """The context for one forward and backward pass while it is engaged."""
        return contextlib.nullcontext()

    def caveat(self) -> str | None:
        """Why it is inexact, or a limit on its exactness that applies to this model."""
        return None

    def describe(self) -> str:
        return self.label

    def lacks_host_room(self, needed: int, margin: float = 1.0) -> str | None:
        """The obstacle to offloading that many bytes, if there is one."""
        room = self.gauges.host_room()
        return f"the host has {size(room)} free, and it needs {size(needed)}" if room < margin * needed else None
