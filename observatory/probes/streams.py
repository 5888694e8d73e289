"""Events on a device's stream, and staying out of the way of CUDA graphs."""

import contextlib
import ctypes
import sys
from collections import defaultdict, deque
from typing import TypeVar

import torch
from torch.accelerator import device_index

from observatory.probes.devices import is_metal

T = TypeVar("T")
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_pools: defaultdict[tuple[str, int], deque[torch.Event]] = defaultdict(deque)


def keep_forever(thing: T) -> T:
    """Leaks an object that would call the driver when freed, an error in a forked worker or after a device fault."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


class DeviceEvent:
    """An event that is recorded now, on the device's current stream. Any thread or forked worker may drop it.

    torch's event goes back to a pool and is never destroyed. Each call selects the device first, since torch's own
    way back to the current device creates a CUDA context there.
    """

    def __init__(self, device: torch.device) -> None:
        self._index = index = torch.accelerator.current_device_index() if device.index is None else device.index
        self._pool = _pools[device.type, index]
        try:
            self.event = self._pool.pop()
        except IndexError:
            self.event = keep_forever(torch.Event(device, enable_timing=True))
        with device_index(index):
            self.event.record(torch.accelerator.current_stream(index))

    def query(self) -> bool:
        with device_index(self._index):
            return self.event.query()

    def synchronize(self) -> None:
        with device_index(self._index):
            self.event.synchronize()

    def seconds_until(self, end: "DeviceEvent") -> float:
        with device_index(self._index):
            return self.event.elapsed_time(end.event) / 1000

    def __del__(self) -> None:
        if hasattr(self, "event"):
            self._pool.append(self.event)


def has_events(device: torch.device) -> bool:
    """Whether the device has events that the background thread can read."""
    if device.type in ("cpu", "meta", "xla") or is_metal(device):
        return False
    try:
        DeviceEvent(device).query()
    except (RuntimeError, TypeError):
        return False
    return True


def side_stream(device: torch.device) -> torch.Stream | None:
    """A new stream, for copies that overlap with computing. None where the device has none."""
    try:
        return None if is_metal(device) else torch.Stream(device)
    except RuntimeError:
        return None


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured. An event that is recorded into one can never be read."""
    if device.type not in ("cuda", "xpu"):
        return False
    return bool(getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)())


def prepare_thread(device: torch.device) -> None:
    """Lets this thread query the device's events while another captures a CUDA graph."""
    if device.type == "cuda" and not torch.version.hip:
        # Otherwise asking about any event makes a capture on another thread fail. torch has no call for this.
        with contextlib.suppress(OSError):
            driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
            driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))
