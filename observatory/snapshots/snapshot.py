"""The one protocol by which anything is rewound: a failed step, an evaluation batch, or a pipeline's call."""

import contextlib
from collections.abc import Iterator
from typing import Protocol


class Snapshot(Protocol):
    """State as it was when this object was made."""

    def restore(self) -> None:
        """Puts it back in place. It may be called any number of times."""


class Snapshots:
    """Several as one. They are restored in their order, and None stands for nothing to restore."""

    def __init__(self, *parts: Snapshot | None) -> None:
        self._parts = parts

    def restore(self) -> None:
        for part in self._parts:
            if part is not None:
                part.restore()


@contextlib.contextmanager
def restoring(*snapshots: Snapshot | None) -> Iterator[None]:
    """For extra work that must leave no trace."""
    try:
        yield
    finally:
        Snapshots(*snapshots).restore()
