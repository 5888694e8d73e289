"""The state of every global random number generator."""

import base64
import random
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True, slots=True)
class RandomState:
    python: Any
    numpy: Any
    host: torch.Tensor
    device: tuple[torch.device, torch.Tensor] | None = None

    @classmethod
    def capture(cls, device: torch.device | None = None) -> "RandomState":
        of_device = None
        if device and device.type not in ("cpu", "meta", "xla"):
            of_device = device, torch.get_device_module(device).get_rng_state(device)
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), of_device)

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
