"""Keeps a slow reading cheap on the training thread."""

from collections.abc import Callable
from time import perf_counter
from typing import Generic, TypeVar

T = TypeVar("T")
_WAIT_PER_COST = 500  # so a reading takes at most 0.2% of the time
_LONGEST_WAIT = 1.0
_SPARING_WAIT = 5.0


class Paced(Generic[T]):
    """Caches a reading for 500 times what it took, but at most a second. With `sparingly`, for five seconds."""

    def __init__(self, read: Callable[[], T]) -> None:
        self._read = read
        self._due = self._overdue = 0.0

    def __call__(self, fresh: bool = False, sparingly: bool = False) -> T:
        start = perf_counter()
        if fresh or start >= (self._overdue if sparingly else self._due):
            self._value = self._read()
            self._due = start + min((perf_counter() - start) * _WAIT_PER_COST, _LONGEST_WAIT)
            self._overdue = start + _SPARING_WAIT
        return self._value
