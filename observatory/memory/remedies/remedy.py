"""One way to need less memory."""

import contextlib
from typing import ClassVar

from observatory.memory.failure import Failure
from observatory.memory.gauges import Gauges

UNAFFECTED = "The weights are unaffected."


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
