"""Keeps a slow reading cheap on the training thread."""

from collections.abc import Callable
from time import perf_counter
from typing import Generic, TypeVar

T = TypeVar("T")
_SPARING = 500  # so a reading takes at most 0.2% of the time
_LONGEST_WAIT = 1.0


class Paced(Generic[T]):
    """Returns the last reading until 500 times its cost has passed, or a second."""

    def __init__(self, read: Callable[[], T]) -> None:
        self._read = read
        self._due = 0.0

    def __call__(self, fresh: bool = False) -> T:
        start = perf_counter()
        if fresh or start >= self._due:
            self._value = self._read()
            self._due = start + min((perf_counter() - start) * _SPARING, _LONGEST_WAIT)
        return self._value
