"""The state of every global random number generator."""

import base64
import json
import random
import struct
from typing import Any, NamedTuple

import numpy as np
import torch

from observatory.snapshots.generators import bit_generator, host_generators, numpy_choice_views


class RandomState(NamedTuple):
    python: Any
    numpy: Any
    host: torch.Tensor
    device: tuple[torch.device, torch.Tensor] | None = None

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.host)
        _memory.forget()
        if self.device:
            device, state = self.device
            torch.get_device_module(device).set_rng_state(state, device)

    def to_json(self) -> dict[str, Any]:
        """The host's generators only."""
        version, words, gauss = self.python
        return {
            "python": [version, _text(struct.pack(f"<{len(words)}I", *words)), gauss],
            "numpy": _numpy_to_json(self.numpy),
            "torch": _text(self.host.numpy().tobytes()),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "RandomState":
        version, words, gauss = saved["python"]
        return cls(
            (version, tuple(np.frombuffer(base64.b64decode(words), "<u4").tolist()), gauss),
            _numpy_from_json(saved["numpy"]),
            torch.frombuffer(bytearray(base64.b64decode(saved["torch"])), dtype=torch.uint8),
        )


class _Memory:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._numpy, self._generators = bit_generator(), host_generators()
        self._choice = numpy_choice_views()
        self._views = self._choice + [view for generator in self._generators for view in generator.views]
        self._seen: bytes | None = None

    def capture(self, device: torch.device | None = None) -> RandomState:
        if b"".join(self._views) != self._seen:
            self._export()
        if device is None or device.type in ("cpu", "meta", "xla"):
            return self._state
        return RandomState(*self._state[:3], (device, torch.get_device_module(device).get_rng_state(device)))

    def _export(self) -> None:
        if bit_generator() is not self._numpy:
            self.forget()
        now = b"".join(self._views)
        self._state = RandomState(*[generator.state() for generator in self._generators])
        self._seen = now if self._choice and all(generator.seen for generator in self._generators) else None


_memory = _Memory()
capture_random = _memory.capture


def _numpy_to_json(state: Any) -> Any:
    """The default generator's state is a tuple. That of any other is a dict, which NumPy also takes back with lists."""
    if isinstance(state, dict):
        return json.loads(json.dumps(state, default=np.ndarray.tolist))
    name, keys, *rest = state
    return [name, _text(keys.astype("<u4").tobytes()), *rest]


def _numpy_from_json(saved: Any) -> Any:
    if isinstance(saved, dict):
        return saved
    name, keys, *rest = saved
    return name, np.frombuffer(base64.b64decode(keys), "<u4"), *rest


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
