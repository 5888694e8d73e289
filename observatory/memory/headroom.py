"""Whether a step is known to fit, because one like it has, with room to spare."""

from observatory.core.events import DeviceMemory
from observatory.probes.batches import tensors_in

_FIRST_STEPS = 3  # the second is the first with the optimizer's state, and DDP builds its buckets anew in it
_AFTER_AN_ERROR = 16  # steps


class Headroom:
    def __init__(self, threshold: float) -> None:
        """From that share of the capacity on, room is little."""
        self._threshold, self._unknown_steps = threshold, _FIRST_STEPS
        self._most_elements = self._longest_side = 0
        self._start: DeviceMemory | None = None
        self._highest = self._transient = 0  # in the last sampled step; and the most that one has added to its start

    def start_step(self, memory: DeviceMemory | None) -> bool:
        """Whether it is known to fit, unless its batch is larger than any before."""
        before, self._start = self._start, memory
        if not (memory and memory.capacity):
            return not self._unknown_steps
        if before:  # what a step leaves behind, such as the optimizer's state, is counted at the next one's start
            self._transient = max(self._transient, self._highest - max(before.allocated, memory.allocated))
        self._highest = 0
        return not self._unknown_steps and memory.allocated + self._transient < self._threshold * memory.capacity

    def sample(self, memory: DeviceMemory | None) -> None:
        """The allocator's peak is shared with the script, so it tells of this step only if this step has moved it."""
        if memory and self._start:
            peak = memory.peak if memory.peak != self._start.peak else None
            self._highest = max(self._highest, memory.allocated, peak or 0)

    def end_step(self) -> None:
        self._unknown_steps = max(self._unknown_steps - 1, 0)

    def note_change(self) -> None:
        self._unknown_steps = max(self._unknown_steps, _FIRST_STEPS)

    def note_error(self, memory: DeviceMemory | None) -> None:
        self._unknown_steps = _AFTER_AN_ERROR
        self._highest = max(self._highest, memory.allocated if memory else 0)

    def measure(self, batches: list[object]) -> tuple[int, bool]:
        """The elements of the largest, and whether one exceeds all before. Attention grows with a side's square."""
        elements = side = 0
        for batch in batches:  # in every step, so without generators
            count = 0
            for tensor in tensors_in(batch):
                if not tensor.is_nested:
                    count, side = count + tensor.numel(), max(side, 0, *tensor.shape[1:])
            elements = max(elements, count)
        if is_larger := elements > self._most_elements or side > self._longest_side:
            self._most_elements, self._longest_side = max(elements, self._most_elements), max(side, self._longest_side)
        return elements, is_larger
