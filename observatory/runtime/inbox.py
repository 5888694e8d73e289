"""The queues between a run and its background thread, and the guard around all that only observes."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Protocol, TypeVar

from observatory.core.errors import ObservatoryError
from observatory.core.events import Event, RunEnd
from observatory.core.findings import Finding, finding
from observatory.core.frames import trail
from observatory.core.oom import is_oom
from observatory.core.privacy import describe
from observatory.core.settings import Settings
from observatory.core.signals import reraise_if_signalled

T = TypeVar("T")
logger = logging.getLogger("observatory")

QUEUE_LENGTH = 20_000


class Unresolved(Protocol):
    """An event that the device may not have finished."""

    def ready(self) -> bool: ...

    def resolve(self) -> Event: ...


class Inbox:
    def __init__(self) -> None:
        self.queue: deque[Unresolved | Event] = deque()
        self.findings: deque[Finding] = deque()  # never dropped
        self.adopted: deque[Event] = deque()
        self.adopted_from: Settings | None = None  # of the run that held those events first
        self.dropped = 0
        self.end: RunEnd | None = None
        self._complained: dict[str, Finding] = {}
        self._off: set[str] = set()

    def put(self, item: Unresolved | Event) -> None:
        if len(self.queue) < QUEUE_LENGTH:
            self.queue.append(item)
        else:
            self.dropped += 1

    def probe(self, name: str, read: Callable[..., T], *args: object) -> T | None:
        """Calls something that only observes. If it raises it is turned off, unless memory was merely short."""
        if name in self._off:
            return None
        try:
            return read(*args)
        except ObservatoryError:
            raise
        except Exception as error:
            self.probe_failed(name, error)
            return None

    def probe_failed(self, name: str, error: Exception) -> bool:
        """Returns whether it is off now."""
        reraise_if_signalled(error)
        if not is_oom(error):
            self.turn_off(name, error)
        return name in self._off

    def turn_off(self, name: str, error: Exception) -> None:
        self._off.add(name)
        self.once(name, failure_of(name, error))

    def once(self, subject: str, found: Finding) -> None:
        if self._complained.setdefault(subject, found) is found:
            self.findings.append(found)


def failure_of(name: str, error: Exception) -> Finding:
    logger.debug("%s failed, through %s", name, ", ".join(trail(error)))
    message = f"{name} failed: {describe(error)}."
    return finding("probe-failed", None, message, "It is off for the rest of this run.", part=name)
