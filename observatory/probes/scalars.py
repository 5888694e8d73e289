"""Numbers that may live on a device."""

import numbers
from typing import Any

import torch

from observatory.core.oom import is_oom
from observatory.probes.async_scalar import AsyncScalar
from observatory.probes.devices import is_metal
from observatory.probes.shards import is_dtensor
from observatory.probes.streams import DeviceEvent


def local(tensor: Any) -> torch.Tensor | None:
    """A DTensor's value where this rank has all of it. Asking the other ranks would add a collective."""
    if not is_dtensor(tensor):
        return tensor if isinstance(tensor, torch.Tensor) else None
    return tensor.to_local() if all(placement.is_replicate() for placement in tensor.placements) else None


class Scalars:
    """Named sums. What lives on a device without events stays unmeasured, except on MPS."""

    _latest: tuple[str, ...] = ()  # prefixes of the names whose last value counts, and not their sum

    def __init__(self, device: torch.device | None) -> None:
        self._device = device
        self._terms: list[tuple[str, float | AsyncScalar | None]] = []  # None is one that was lost

    def add(self, name: str, value: Any) -> None:
        """Ignores a value that is not a scalar. One on a device is copied without a sync."""
        try:
            if type(value) in (int, float, AsyncScalar):
                self._terms.append((name, value))
            elif type(value) is torch.Tensor and value.is_cpu:
                self._terms.append((name, value.item()))
            elif (tensor := local(value)) is not None and tensor.numel() == 1:
                self._terms.append((name, tensor.item() if tensor.is_cpu else self._send(tensor)))
            elif isinstance(value, numbers.Real):
                self._terms.append((name, float(value)))
        except RuntimeError:
            return

    def extend(self, other: "Scalars") -> None:
        self._terms += other._terms  # noqa: SLF001

    def sums(self, arrived: bool) -> dict[str, float]:
        """`arrived` tells whether an event recorded after the last `add` has completed. A lost term voids its sum."""
        sums: dict[str, float] = {}
        lost = []
        for name, value in self._terms:
            if isinstance(value, AsyncScalar):
                value = value.read() if arrived else None
            if value is None:
                lost.append(name)
            else:
                sums[name] = sums[name] + value if name in sums and not name.startswith(self._latest) else value
        return {name: total for name, total in sums.items() if name not in lost} if lost else sums

    def _send(self, tensor: torch.Tensor) -> AsyncScalar | float | None:
        if is_metal(tensor.device):  # no other thread may read it later
            return tensor.item()
        if self._device is None:
            return None
        try:
            if tensor.requires_grad or tensor.dim() or tensor.device != self._device:
                tensor = tensor.detach().reshape(()).to(self._device, non_blocking=True)
            return AsyncScalar(tensor)
        except RuntimeError as error:  # after a device-side assert every call fails
            self._device = self._device if is_oom(error) else None
            return None


class AsyncFlag:
    """A boolean on the device. `read` syncs only if it is called before `arrived` is true."""

    def __init__(self, flag: torch.Tensor) -> None:
        self.value, self._event = AsyncScalar(flag), DeviceEvent(flag.device)

    def arrived(self) -> bool:
        return self._event.query()

    def read(self) -> bool:
        if not self._event.query():
            self._event.synchronize()
        return bool(self.value.read())
