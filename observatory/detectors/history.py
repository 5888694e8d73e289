"""A run's steps and curves, downsampled to a bounded size."""

import itertools
import math
from dataclasses import dataclass
from operator import itemgetter

from observatory.core.events import Interval

MOST_BUCKETS = 256
Point = tuple[int, float]  # a step and its value


@dataclass(slots=True)
class StepBucket:
    last_step: int
    steps: int
    end: float
    seconds: dict[str, float]
    positions: int  # tokens and padding
    loss: float | None
    allocated: int | None
    peak: int | None
    full_collections: int

    def merge(self, later: "StepBucket") -> None:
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
    """The first step stays a bucket of its own."""

    def __init__(self) -> None:
        self.buckets: list[StepBucket] = []
        self._length = 1

    def add(self, step: Interval) -> None:
        buckets, memory = self.buckets, step.memory
        bucket = StepBucket(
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
        if len(buckets) > 1 and buckets[-1].steps < self._length:
            buckets[-1].merge(bucket)
            return
        bucket.seconds = dict(step.seconds)
        if len(buckets) > MOST_BUCKETS:
            for earlier, later in zip(buckets[1::2], buckets[2::2], strict=True):
                earlier.merge(later)
            buckets[1:] = buckets[1::2]
            self._length = min(kept.steps for kept in buckets[1:])
        buckets.append(bucket)


class Curve:
    """One number by step. Each stretch of steps keeps its lowest and highest point, so that no spike is lost.

    It also keeps a stretch's first NaN or infinity, and the two ends of the curve.
    """

    def __init__(self, most: int) -> None:
        self._most, self._width = max(most, 8), 1
        self._points: list[Point] = []

    def add(self, step: int, value: float) -> None:
        self._points.append((step, value))
        if len(self._points) > 8 * self._most:
            self._thin()

    def points(self) -> list[Point]:
        self._thin()
        return self._points

    def _thin(self) -> None:
        points = sorted(dict(self._points).items())
        while len(points) > self._most:
            kept = dict((points[0], points[-1]))
            for _, group in itertools.groupby(points, lambda point: point[0] // self._width):
                kept.update(_extremes(list(group)))
            points = sorted(kept.items())
            self._width *= 2 if len(points) > self._most else 1
        self._points = points


def _extremes(points: list[Point]) -> list[Point]:
    finite = [point for point in points if math.isfinite(point[1])]
    kept = [pick(finite, key=itemgetter(1)) for pick in (min, max)] if finite else []
    if len(finite) < len(points):
        kept.append(next(point for point in points if not math.isfinite(point[1])))
    return kept
