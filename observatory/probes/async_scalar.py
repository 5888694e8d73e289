"""Reads scalars from a device without a sync."""

import functools
import os
from collections import deque

import torch

from observatory.probes.streams import keep_forever

_SLOTS = 2048


@functools.cache
def _free_slots() -> deque[torch.Tensor]:
    """One pinned block for the life of the process. Freeing one after a device-side assert would abort it."""
    try:
        with torch.inference_mode(False):
            block = torch.empty(_SLOTS, dtype=torch.float32, device="cpu", pin_memory=True)
    except RuntimeError:
        return deque()
    return deque(keep_forever(block).unbind())


class AsyncScalar:
    """A device scalar that is copied to the host without a sync.

    Record a `DeviceEvent` after making it. Once that has completed, any thread may call `read`.
    """

    def __init__(self, scalar: torch.Tensor) -> None:
        self._has_arrived = False
        self._pool: deque[torch.Tensor] | None = _free_slots()
        try:
            self._copy = self._pool.pop().copy_(scalar, non_blocking=True)
        except IndexError:
            self._copy = scalar.to("cpu", torch.float32, non_blocking=True)
            self._pool, self._pid = None, os.getpid()

    def read(self) -> float:
        self._has_arrived = True
        return self._copy.item()

    def __del__(self) -> None:
        if self._pool is None:
            if os.getpid() != self._pid:  # freeing pinned memory records a CUDA event
                keep_forever(self._copy)
        elif self._has_arrived:  # otherwise the device may yet write to the slot
            self._pool.append(self._copy)
