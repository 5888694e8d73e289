"""One batch of an evaluation: runs it whole, again, or in parts, as if prediction_step had seen it once."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from observatory.compat.torch import pytree
from observatory.core.oom import is_oom
from observatory.core.patching import Call
from observatory.core.signals import reraise_if_signalled
from observatory.distributed import ranks
from observatory.engine.loop import TrainingLoop
from observatory.memory.remedies import joining, splitting
from observatory.memory.replay import versions_of
from observatory.memory.split import find_weighing
from observatory.probes.batches import shallow_copy
from observatory.snapshots.random_state import capture_random
from observatory.snapshots.snapshot import Snapshots, restoring


class _Counted(BaseException):
    """Ends a pass that was only made for its count of labels."""


class EvaluatedBatch:
    def __init__(self, loop: TrainingLoop, step: Call, inputs: Any) -> None:
        self._loop, self._step = loop, step
        self.inputs = shallow_copy(inputs)  # as it came, since the step may pop or replace its entries
        self._versions = versions_of(inputs)
        # The labels are counted over the whole batch, and once: that may be a collective, and parts then add up.
        self._counts: list[Any] = []
        self._next_count, self._is_part, self._last_count = 0, False, -1
        self._thread = threading.get_ident()
        self._collectives = ranks.collectives_so_far()
        self.snapshot = self._snapshot()

    def _snapshot(self) -> Snapshots:
        return Snapshots(capture_random(self._loop.device), self._loop.evaluation.snapshot())

    @property
    def was_written_to(self) -> bool:
        return versions_of(self.inputs) != self._versions

    @property
    def began_a_collective(self) -> bool:
        """One that another pass would repeat."""
        return ranks.collectives_so_far() > self._collectives

    def whole(self, inputs: Any) -> Any:
        self._next_count, self._is_part = 0, False
        return self._step(inputs)

    def in_parts(self, count: int, join: joining.Join) -> Any:
        """The result is on the host."""
        parts = splitting.cut(self.inputs, count)
        return join([self._part(part) for part in parts], parts)

    def find_join(self, padding: int) -> joining.Join | None:
        def weigh(pick: joining.Pick) -> splitting.Weighing | None:
            return find_weighing(self._loop, self.inputs, lambda part: pick(self._part(part)))

        try:
            once, twice = self._part(splitting.rows(self.inputs, 0, 1)), joining.UNKNOWN
            with _unless_oom():
                twice = self._part(splitting.taken(self.inputs, [0, 0]))
            return joining.plan(once, twice, weigh, padding)
        except Exception as error:  # a row may be half a pair
            reraise_if_signalled(error)
            is_oom(error)  # which counts it as seen
            return None

    def _part(self, part: Any) -> Any:
        self._next_count, self._is_part = 0, True
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, self._step(splitting.cloned(part)))

    def count_labels(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:  # it counts for a batch of its own
            return call(*args, **kwargs)
        index = self._next_count
        if index == len(self._counts):
            if self._is_part:
                self._count_whole(index)
            else:
                before = ranks.collectives_so_far()
                self._counts.append(call(*args, **kwargs))
                self._collectives += ranks.collectives_so_far() - before
        if index == self._last_count:
            raise _Counted
        self._next_count = index + 1
        return self._counts[index]

    def _count_whole(self, index: int) -> None:
        """Through the step itself, which may mask or make the labels first."""
        self._last_count = index
        try:
            with restoring(self._snapshot()), contextlib.suppress(_Counted):
                self.whole(splitting.cloned(self.inputs))
        finally:
            self._is_part, self._last_count = True, -1


@contextlib.contextmanager
def _unless_oom() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_oom(error):
            raise
