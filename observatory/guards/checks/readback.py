"""Checksums of weights, and small tensors that come to the host without a sync."""

import os

import torch

from observatory.probes.streams import DeviceEvent, keep_forever

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def has_checksum(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_quantized) and tensor.itemsize in _INTEGERS


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of its bit patterns. It is exact in any order of summing, and takes no memory."""
    bits = tensor.detach().view(_INTEGERS[tensor.itemsize])
    return bits.sum(dtype=bits.dtype).long()


class Readback:
    def __init__(self, values: torch.Tensor, device: torch.device | None) -> None:
        """`device` is the run's, if that has events."""
        self._pid, is_async = os.getpid(), device is not None and values.device.type == device.type
        self._copy = values.to("cpu", non_blocking=is_async)
        self._event = DeviceEvent(values.device) if is_async else None

    def arrived(self) -> bool:
        return self._event is None or self._event.query()

    def read(self) -> list[float]:
        """It syncs only if it is called before `arrived` is true."""
        if self._event and not self._event.query():
            self._event.synchronize()
        return self._copy.tolist()

    def __del__(self) -> None:
        if os.getpid() != self._pid:  # freeing pinned memory calls the driver
            keep_forever(vars(self).copy())
