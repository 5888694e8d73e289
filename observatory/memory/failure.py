"""What is known of an out-of-memory error."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from observatory.core.events import DeviceMemory
from observatory.core.text import size


@dataclass(frozen=True)
class Breakdown:
    module: str | None  # None outside the model. The model itself goes by its class.
    phase: str | None  # forward or backward, if the stack shows one
    parts: dict[str, int]  # bytes of weights, gradients, optimizer_state, activations, logits and, on a device, other
    layers: dict[str, int]  # the activations, in the order of the forward pass
    outgrows_device: bool = False  # whether the whole step may need more than the device has, however it is laid out

    def __str__(self) -> str:
        held = (f"{name.replace('_', ' ')} {size(amount)}" for name, amount in self.parts.items() if amount)
        where = f"That was in {self.module}. " if self.module else ""
        return f"{where}Held by: {', '.join(held)}."

    def evidence(self) -> dict[str, Any]:
        named = {"module": self.module} if self.module else {}
        amounts = {f"{name}_bytes": amount for name, amount in self.parts.items()}
        return {**named, **amounts, "activations_by_layer": self.layers}


@dataclass(frozen=True)
class Inspector:
    """`Explainer.measure`, for the modules that `breakdown/` itself imports. `MemoryBreakdown` shares it."""

    measure: Callable[[BaseException], Breakdown | None]


@dataclass(frozen=True)
class Failure:
    phase: str  # data, forward, backward, clipping, optimizer or evaluate; in a pipeline move, call or vae
    on_host: bool
    requested: int | None
    memory: DeviceMemory | None  # when the allocation failed. `reserved` is None unless the error says.
    elements: int = 0  # of the batch
    gradients: int = 0  # bytes
    rows: int = 0
    breakdown: Breakdown | None = None
    step: int | None = None  # a hand-written loop hears of an error in the script's own lines only after its epoch

    @property
    def shortfall(self) -> int | None:
        """What the device lacked for the allocation that failed. None if it was not full, or that is not known."""
        memory = self.memory
        if self.on_host or not (memory and memory.capacity and self.requested):
            return None
        return max(memory.allocated + self.requested - memory.capacity, 0) or None

    @property
    def is_fragmentation(self) -> bool:
        """The allocator held enough unused bytes, but in pieces, and the rest of the step would have fitted too."""
        memory = self.memory
        if self.on_host or not (memory and memory.reserved and self.requested):
            return False
        if self.breakdown and self.breakdown.outgrows_device:
            return False
        unused = memory.reserved - memory.allocated
        return unused >= self.requested and unused > 0.1 * memory.reserved
