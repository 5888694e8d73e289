"""Numbers that live on a device, brought to the host without waiting for them."""

from typing import Any

import torch

from observatory.core.oom import is_oom


def has_events(device: torch.device) -> bool:
    if device.type in ("cpu", "meta", "xla"):
        return False
    try:
        recorded_event(device).query()
    except (RuntimeError, TypeError):
        return False
    return True


def recorded_event(device: torch.device) -> torch.Event:
    event = torch.Event(device, enable_timing=True)
    event.record(torch.accelerator.current_stream(device))
    return event


def local(tensor: Any) -> torch.Tensor | None:
    """A DTensor's value where this rank has all of it. Asking the other ranks would add a collective."""
    if not hasattr(tensor, "placements"):
        return tensor if isinstance(tensor, torch.Tensor) else None
    return tensor.to_local() if all(placement.is_replicate() for placement in tensor.placements) else None


class Scalars:
    """Named sums. After `send`, and once an event recorded behind it has passed, `sums` holds them all."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._names: list[str] = []
        self.tensors: list[torch.Tensor] = []
        self._copy: torch.Tensor | None = None

    def add(self, name: str, value: object) -> None:
        if isinstance(value, (int, float)):
            self._sums[name] = self._sums.get(name, 0) + value
        elif isinstance(value, torch.Tensor):
            tensor = value if type(value) is torch.Tensor else local(value)
            if tensor is None or tensor.numel() != 1:
                return
            if tensor.is_cpu:
                self._sums[name] = self._sums.get(name, 0) + tensor.item()
            else:
                self._names.append(name)
                self.tensors.append(tensor.detach())

    def send(self, device: torch.device | None) -> None:
        """With no device that has events, what lives on a device stays unmeasured."""
        tensors, self.tensors = self.tensors, []
        if tensors and device:
            try:
                gathered = [tensor.to(device, torch.float32, non_blocking=True).reshape(()) for tensor in tensors]
                self._copy = torch.stack(gathered).to("cpu", non_blocking=True)
            except Exception as error:
                if not is_oom(error):
                    raise

    def sums(self, arrived: bool) -> dict[str, float]:
        if not arrived or self._copy is None:
            return {name: value for name, value in self._sums.items() if name not in self._names}
        sums = dict(self._sums)
        for name, value in zip(self._names, self._copy.tolist(), strict=True):
            sums[name] = sums.get(name, 0) + value
        return sums


class LateFlag:
    """A device's yes or no, read once it has arrived."""

    def __init__(self, flag: torch.Tensor) -> None:
        self._copy = flag.to("cpu", non_blocking=True)
        self._event = recorded_event(flag.device)

    def arrived(self) -> bool:
        return self._event.query()

    def read(self) -> bool:
        if not self._event.query():
            self._event.synchronize()
        return bool(self._copy)
