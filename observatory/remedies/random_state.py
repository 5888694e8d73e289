"""The state of every global random number generator."""

import _random
import base64
import ctypes
import random
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

_TWISTER_BYTES = 625 * 4  # its words and its position
_bit_generator: Callable[[], Any] = vars(np.random)["get_bit_generator"]


class _Remembered:
    """Exporting a Mersenne Twister takes up to 50 µs. Seeing that its bytes are as they were takes under one."""

    def __init__(self, generator: object, address: int, length: int, export: Callable[[], Any]) -> None:
        self.generator, self.export = generator, export
        self.view = (ctypes.c_char * length).from_address(address)
        self.bytes = b""
        self.state: Any = None

    def refresh(self) -> Any:
        self.bytes, self.state = self.view.raw, (state := self.export())
        return state


def _python() -> _Remembered:
    generator, header = random.random.__self__, object.__basicsize__  # type: ignore[attr-defined]
    return _Remembered(generator, id(generator) + header, _random.Random.__basicsize__ - header, random.getstate)


def _numpy() -> _Remembered:
    generator = _bit_generator()
    length = _TWISTER_BYTES if type(generator) is np.random.MT19937 else 0
    return _Remembered(generator, generator.ctypes.state_address, length, np.random.get_state)


_last = [_python(), _numpy()]


class RandomState(NamedTuple):
    python: Any
    numpy: Any
    host: torch.Tensor
    device: tuple[torch.device, torch.Tensor] | None = None

    @staticmethod
    def capture(device: torch.device | None = None) -> "RandomState":
        python, numpy = _last
        if _bit_generator() is not numpy.generator:
            numpy = _last[1] = _numpy()
        # A normal draw leaves a spare one outside those bytes. While there is one, they do not tell all.
        of_python, of_numpy = python.state, numpy.state
        if python.view.raw != python.bytes or of_python[2] is not None:
            of_python = python.refresh()
        if not numpy.bytes or numpy.view.raw != numpy.bytes or of_numpy[3]:
            of_numpy = numpy.refresh()
        of_device = None
        if device and device.type not in ("cpu", "meta", "xla"):
            of_device = device, torch.get_device_module(device).get_rng_state(device)
        return tuple.__new__(RandomState, (of_python, of_numpy, torch.default_generator.get_state(), of_device))

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.host)
        for remembered in _last:
            remembered.bytes = b""
        if self.device:
            device, state = self.device
            torch.get_device_module(device).set_rng_state(state, device)

    def to_json(self) -> dict[str, Any]:
        """The host's generators only."""
        version, words, gauss = self.python
        name, keys, *rest = self.numpy
        return {
            "python": [version, _text(struct.pack(f"<{len(words)}I", *words)), gauss],
            "numpy": [name, _text(keys.astype("<u4").tobytes()), *rest],
            "torch": _text(self.host.numpy().tobytes()),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "RandomState":
        version, words, gauss = saved["python"]
        name, keys, *rest = saved["numpy"]
        return cls(
            (version, tuple(np.frombuffer(base64.b64decode(words), "<u4").tolist()), gauss),
            (name, np.frombuffer(base64.b64decode(keys), "<u4"), *rest),
            torch.frombuffer(bytearray(base64.b64decode(saved["torch"])), dtype=torch.uint8),
        )


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
