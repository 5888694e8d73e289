"""The states of the host's global generators, exported only when they have changed.

Exporting a Mersenne Twister takes up to 50 µs, and a step needs them three times. So a few bytes of each are read in
place: its position, which a draw moves, and the words beside it, which any other change renews.
"""

import ctypes
import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_WORDS = 624 * 4
_TELLING = 24
bit_generator: Callable[[], Any] = vars(np.random)["get_bit_generator"]


def _views(*addresses: int) -> list[Any]:
    return [memoryview((ctypes.c_char * _TELLING).from_address(address)).cast("B") for address in addresses]


def _torch_views(generator: torch.Generator, offset: int) -> list[Any]:
    """After the seed come the position and the words, and then the spare draws of a normal distribution."""
    seed = generator._cdata + offset  # type: ignore[attr-defined]
    return _views(seed + 8, seed + _TELLING + _WORDS)


@functools.cache
def _torch_offset() -> int | None:
    """Where a generator has its seed. None unless a trial shows that its layout is as we know it."""
    seed = 0x0B5E_7A70_0B5E_7A70
    trial = torch.Generator("cpu").manual_seed(seed)
    if (
        not hasattr(trial, "_cdata")
        or (offset := ctypes.string_at(trial._cdata, 256).find(seed.to_bytes(8, "little"))) < 0
    ):
        return None
    views, seen = _torch_views(trial, offset), set()
    for _ in range(6):  # every second one only takes the spare
        seen.add(b"".join(views))
        torch.randn(1, generator=trial, device="cpu")
    return offset if len(seen) == 6 else None


def numpy_choice_views() -> list[Any]:
    """Where NumPy notes which bit generator is the global one, if that is found."""
    holder = id(np.random.mtrand.rand.__self__) + object.__basicsize__  # type: ignore[attr-defined]
    views = _views(holder)
    return views if id(bit_generator()) in views[0].cast("P") else []


class Remembered:
    def __init__(self, export: Callable[[], Any], views: list[Any], has_spare: Callable[[Any], object]) -> None:
        """While Python or NumPy hold a spare normal draw, the bytes do not tell all."""
        self._export, self.views, self._has_spare = export, views, has_spare
        self.seen: bytes | None = None

    def state(self) -> Any:
        if (now := b"".join(self.views)) != self.seen:
            self._state = self._export()
            self.seen = now if self.views and not self._has_spare(self._state) else None
        return self._state


def host_generators() -> tuple[Remembered, Remembered, Remembered]:
    """Python's, NumPy's and torch's."""
    numpy, offset = bit_generator(), _torch_offset()
    of_python = _views(id(random.random.__self__) + object.__basicsize__)  # type: ignore[attr-defined]
    is_twister = type(numpy) is np.random.MT19937
    of_numpy = _views(numpy.ctypes.state_address + _WORDS + 4 - _TELLING) if is_twister else []
    export_numpy = np.random.get_state if is_twister else lambda: np.random.get_state(legacy=False)
    of_torch = [] if offset is None else _torch_views(torch.default_generator, offset)
    return (
        Remembered(random.getstate, of_python, lambda state: state[2] is not None),
        Remembered(export_numpy, of_numpy, lambda state: state[3]),
        Remembered(torch.default_generator.get_state, of_torch, lambda state: False),
    )
