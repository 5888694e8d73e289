"""The state of every global random number generator."""

import base64
import json
import random
import struct
from typing import Any, NamedTuple

import numpy as np
import torch


class RandomState(NamedTuple):
    """A snapshot of Python's, NumPy's and torch's global generators, and optionally of one device's."""

    python: Any
    numpy: Any
    host: torch.Tensor
    device: tuple[torch.device, torch.Tensor] | None = None

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.host)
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


def capture_random(device: torch.device | None = None) -> RandomState:
    """It takes some tens of microseconds, most of them NumPy's, and does not wait for the device."""
    numpy: Any = np.random  # its stubs lack get_bit_generator
    has_tuple_form = type(numpy.get_bit_generator()) is np.random.MT19937  # NumPy warns if another is asked for it
    on_device = None
    if device is not None and device.type not in ("cpu", "meta", "xla"):
        on_device = device, torch.get_device_module(device).get_rng_state(device)
    return RandomState(random.getstate(), numpy.get_state(legacy=has_tuple_form), torch.get_rng_state(), on_device)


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
