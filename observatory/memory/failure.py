"""What is known of an out-of-memory error."""

from dataclasses import dataclass

from observatory.core.events import DeviceMemory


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
