"""The course of a run, however long, in a bounded number of stretches."""

from dataclasses import dataclass

from observatory.core.events import Interval

MOST_STRETCHES = 256


@dataclass(slots=True)
class Stretch:
    last_step: int
    steps: int
    end: float
    seconds: dict[str, float]
    positions: int  # tokens and padding
    loss: float | None
    allocated: int | None
    peak: int | None
    full_collections: int

    def absorb(self, later: "Stretch") -> None:
        self.last_step, self.end = later.last_step, later.end
        self.steps += later.steps
        self.positions += later.positions
        self.full_collections += later.full_collections
        for phase, seconds in later.seconds.items():
            self.seconds[phase] = self.seconds.get(phase, 0.0) + seconds
        self.loss = self.loss if later.loss is None else later.loss
        if later.allocated is not None:
            self.allocated, self.peak = later.allocated, later.peak


class History:
    """The first step stays a stretch of its own."""

    def __init__(self) -> None:
        self.stretches: list[Stretch] = []
        self._length = 1

    def add(self, step: Interval) -> None:
        stretches, memory = self.stretches, step.memory
        stretch = Stretch(
            step.step,
            step.count,
            step.start + step.duration,
            step.seconds,
            (step.tokens or 0) + (step.padding or 0),
            step.loss,
            memory.allocated if memory else None,
            memory.peak if memory else None,
            sum(total.cycles for total in step.gc if total.generation == 2) if step.gc else 0,
        )
        if len(stretches) > 1 and stretches[-1].steps < self._length:
            stretches[-1].absorb(stretch)
            return
        stretch.seconds = dict(step.seconds)
        if len(stretches) > MOST_STRETCHES:
            for earlier, later in zip(stretches[1::2], stretches[2::2], strict=True):
                earlier.absorb(later)
            stretches[1:] = stretches[1::2]
            self._length = min(kept.steps for kept in stretches[1:])
        stretches.append(stretch)
