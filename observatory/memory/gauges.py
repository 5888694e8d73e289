"""How the memory plugins and the remedies see memory, make room, and put a failure into words."""

import traceback
from dataclasses import dataclass

import torch

from observatory.core.events import DeviceMemory
from observatory.core.oom import is_host_oom, requested_bytes
from observatory.core.text import size
from observatory.memory.failure import Failure
from observatory.memory.reclaim import Reclaimed, reclaim
from observatory.probes.allocator import AllocatorProbe
from observatory.probes.host import HostProbe


@dataclass
class Gauges:
    device: torch.device  # where the model computes
    allocator: AllocatorProbe | None  # None where that is the host
    host: HostProbe | None
    may_reclaim: bool = True

    def read(self, fresh: bool = False) -> DeviceMemory | None:
        return self.allocator.read(fresh=fresh) if self.allocator else None

    def used(self) -> int:
        """Where the model computes."""
        memory = self.read()
        return memory.allocated if memory else self.host.private_bytes() if self.host else 0

    def room(self, fresh: bool = False) -> int:
        """Free where the model computes."""
        memory = self.read(fresh)
        return memory.capacity - memory.allocated if memory and memory.capacity is not None else self.host_room()

    def host_room(self) -> int:
        return self.host.room() if self.host else 0

    def reclaim(self, collect: bool = True) -> Reclaimed:
        return reclaim(self.allocator, self.host, collect) if self.may_reclaim else Reclaimed(0, 0, 0)

    def failure_of(self, error: BaseException, phase: str, elements: int = 0, rows: int = 0, held: int = 0) -> Failure:
        """Measures what the failed attempt holds, then lets go of it: the traceback keeps its activations alive."""
        memory = self.allocator.read_at(error) if self.allocator else None
        traceback.clear_frames(error.__traceback__)
        return Failure(
            phase, is_host_oom(error) or memory is None, requested_bytes(error), memory, elements, held, rows
        )

    def what_happened(self, failure: Failure, subject: str) -> str:
        text = f"{subject} ran out of memory on {'the host' if failure.on_host else self.device}"
        if failure.requested:
            text += f", asking for {size(failure.requested)} more"
        if not failure.on_host and (memory := failure.memory) and memory.capacity is not None:
            text += f" with {size(memory.allocated)} of {size(memory.capacity)} in use"
            if failure.is_fragmentation:
                text += f". Another {size((memory.reserved or 0) - memory.allocated)} was free, but fragmented"
        return text + "."
