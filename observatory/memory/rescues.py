"""What operator retry has done in the step under way, for the plugins that plan and replay."""

from collections.abc import Callable
from dataclasses import dataclass

from observatory.memory.failure import Failure
from observatory.memory.reclaim import Reclaimed
from observatory.memory.remedies.saved_activations import SavedActivations


@dataclass
class Rescue:
    """The errors of one step. They make one finding."""

    failure: Failure  # the first
    errors: int = 0
    freed: Reclaimed = Reclaimed(0, 0, 0)  # noqa: RUF009
    offloaded: int = 0  # the most bytes that were on the host at once


@dataclass
class Rescues:
    activations: SavedActivations
    obstacle: str | None  # to operator retry
    before_replay: Callable[[], None]  # turns it on, and forgets the attempt that has failed
    is_on: bool = False
    is_planned: bool = False  # whether a plan expects this step to be short of memory
    elements: int = 0  # of the largest micro-batch of the latest fetch
    offloaded: int = 0  # as `Rescue.offloaded`, until the plan has heard of it
    unreported: Rescue | None = None

    def take(self) -> Rescue | None:
        rescue, self.unreported = self.unreported, None
        return rescue
