"""What `RowTap` shares: the dataset indices of the recent steps, and some of the batches while they are on the host."""

from array import array
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

_MOST_STEPS, _MOST_BYTES = 8192, 1 << 21  # the background thread asks up to a second late
_OF_ONE_STEP = 1 << 16  # bytes. A script may read any number of batches without an update.


def packed(indices: Any) -> bytes | None:
    """None for keys that are not numbers, which could be content, and for an iterator, which reading would use up."""
    try:
        if type(indices) is not list:
            if not getattr(indices, "is_cpu", True):
                return None
            indices = indices.tolist() if hasattr(indices, "tolist") else indices
            indices = indices if isinstance(indices, list | tuple | range) else [indices]
        return array("q", indices).tobytes()
    except (TypeError, OverflowError):
        return None


class StepRows:
    """The dataset indices that this rank trained on in the recent steps. Any thread may ask.

    Example:
        ```python
        rows = self.find(StepRows)
        self.report(..., rows=rows and rows.of(self.steps.number))
        ```
    """

    def __init__(self) -> None:
        self._steps: OrderedDict[int | None, bytes] = OrderedDict()
        self._bytes = 0

    def of(self, step: int | None) -> list[int] | None:
        """Of the micro-batches fetched so far. None for a stream, an unknown loader, or a step long past."""
        return array("q", self._steps.get(step, b"")).tolist() or None

    def add(self, step: int, indices: bytes) -> None:
        steps = self._steps
        earlier = steps.get(step, b"")
        steps[step] = kept = (earlier + indices)[-_OF_ONE_STEP:]
        self._bytes += len(kept) - len(earlier)
        while self._bytes > _MOST_BYTES or len(steps) > _MOST_STEPS:
            self._bytes -= len(steps.popitem(last=False)[1])

    def forget(self, step: int) -> None:
        self._bytes -= len(self._steps.pop(step, b""))


class Source(NamedTuple):
    """The loader that a batch came from."""

    workers: int = 0
    is_split: bool = False  # whether the rows are known to be split between the ranks


class HostBatch(NamedTuple):
    data: Any  # as collated. It is the loop's own, so neither change nor keep it.
    position: int  # among the batches that its loader has read in this epoch, from 0
    source: Source
    worker: int | None = None  # where several read a stream


class HostBatches:
    """Each listener gets the first batches of a run, and then one of each sampled step. `DataCheck` subscribes."""

    def __init__(self) -> None:
        self.listeners: tuple[Callable[[HostBatch], object], ...] = ()
        self.loader_is_known = False  # else a batch is shown only once its loader has led to a backward pass

    def subscribe(self, listener: Callable[[HostBatch], object]) -> Callable[[], None]:
        """Returns what undoes it."""
        self.listeners += (listener,)

        def undo() -> None:
            self.listeners = tuple(each for each in self.listeners if each is not listener)

        return undo
