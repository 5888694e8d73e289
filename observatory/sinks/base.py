"""What the built-in sinks share: their protocol, and threads for those that talk to a network."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from observatory.core.events import Event
from observatory.core.privacy import describe
from observatory.core.protocols import Sink

_PAUSE = 0.2


class OnFailure(Protocol):
    def __call__(self, reason: str, dropped: int = 0, /) -> None:
        """`dropped` counts the events or spans that are lost for good."""


class Exporter(Sink, Protocol):
    """A built-in sink, which lives for one run. Its `write` shares the run's thread, so it never waits for a network.

    One that buffers also has `unsent`, the number of events in its buffer. One with `send_again` can be written to
    after its close, and so reports what the others have lost at theirs.
    """

    def close(self) -> None:
        """Delivers what is left. It may block: the runtime calls it on a thread that it can abandon."""


class Sender:
    """Calls `send` every few seconds on its own thread, and once more at the close. A failure is tried again."""

    def __init__(self, send: Callable[[], None], every: float, on_failure: OnFailure, insists: bool = False) -> None:
        self.send, self._every, self._on_failure, self._insists = send, every, on_failure, insists
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._loop, name="observatory-sender", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _loop(self) -> None:
        was_taken = True
        while not self._closing.wait(self._every):
            was_taken = self._attempt()
        if was_taken and self._insists:  # nothing makes up for the last send, so one refusal must not lose it
            with contextlib.suppress(Exception):
                self.send()
                return
            time.sleep(_PAUSE)
        self._attempt()

    def _attempt(self) -> bool:
        try:
            self.send()
        except Exception as error:
            self._on_failure(describe(error))
            return False
        return True


class Detached:
    """Runs a sink that may block, as one with the user's own span processors can, on a thread of its own."""

    def __init__(self, sink: Exporter, on_failure: OnFailure) -> None:
        self._sink, self._on_failure = sink, on_failure
        self._batches: deque[Sequence[Event]] = deque(maxlen=100)
        self._in_hand = 0
        self._sender = Sender(self._send, 0.2, on_failure)

    @property
    def unsent(self) -> int:
        return self._in_hand + sum(map(len, self._batches.copy()))

    def write(self, events: Sequence[Event]) -> None:
        if len(self._batches) == self._batches.maxlen:
            self._on_failure("it has fallen behind, and the oldest data is dropped", len(self._batches[0]))
        self._batches.append(events)

    def close(self) -> None:
        self._sender.close()
        self._sink.close()

    def _send(self) -> None:
        while self._batches:
            events = self._batches.popleft()
            self._in_hand = len(events)
            self._sink.write(events)
            self._in_hand = 0
