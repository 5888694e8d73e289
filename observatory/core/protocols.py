"""The two ways to extend Observatory. The built-in detectors and sinks follow the same protocols."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from observatory.core.events import Event
from observatory.core.findings import Finding

Findings = Finding | Iterable[Finding] | None


class Detector(Protocol):
    """Turns events into findings, off the training thread. A function of one event works too.

    Its findings go to the log, the record, the reports, the exporters and `on_finding`. Of one code, a run keeps the
    first ten and then each power of two. A detector that raises is turned off for the rest of the run, and one that
    blocks holds up nothing else. Both are reported once, as `extension-failed`.

    Example:
        ```python
        class HighLoss:
            def detect(self, event):
                if isinstance(event, Interval) and event.loss is not None and event.loss > 10:
                    return Finding("high-loss", "warning", event.step, f"The loss was {event.loss:.1f}.")

        callback = ObservatoryCallback(detectors=[HighLoss()])
        ```
    """

    def detect(self, event: Event, /) -> Findings:
        """Looks at one event.

        Args:
            event: The next event of this rank, from the `RunInfo` that starts a run to its `RunEnd`.

        Returns:
            A finding with a code of your own, several of them, or None.
        """


class Sink(Protocol):
    """Takes events out of the process, off the training thread. A function of a list of events works too.

    A sink that raises is turned off for the rest of the run, and one that blocks holds up nothing else. Both are
    reported once, as `extension-failed`. Observatory never closes your sink, since the next run may use it too.

    Example:
        ```python
        class PrintLosses:
            def write(self, events):
                for event in events:
                    if isinstance(event, Interval) and event.kind == "step":
                        print(event.step, event.loss)

        callback = ObservatoryCallback(sinks=[PrintLosses()])
        ```
    """

    def write(self, events: Sequence[Event], /) -> None:
        """Takes the events since the last call, about once a second.

        Args:
            events: Events of this rank, findings included. Each run starts with a `RunInfo` and has one `RunEnd`.
        """
