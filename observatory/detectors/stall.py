"""How long a run may go without progress before that is a stall."""

from observatory.core.events import Interval

_TIMES_USUAL = 20
_TIMES_LONGEST = 3
_UNTRIED = 60  # times the least, for what has not been seen yet: compiling and a first checkpoint take minutes
_MEMORY = 0.1


class StallTimeout:
    """Grows with the usual and the longest step, evaluation and checkpoint so far."""

    def __init__(self, least: float) -> None:
        self._least = least
        self.usual: float | None = None
        self._first: float | None = None
        self._longest: dict[str, float] = {}

    def update(self, interval: Interval) -> None:
        duration = interval.duration
        if interval.kind == "step" and self._first is None:
            # Workers start again with each epoch, but the model is compiled only once.
            self._first, duration = duration, interval.seconds.get("data", 0.0)
        elif interval.kind == "step":
            self.usual = duration if self.usual is None else self.usual + _MEMORY * (duration - self.usual)
        self._longest[interval.kind] = max(self._longest.get(interval.kind, 0.0), duration)

    def seconds(self, phase: str, is_over: bool) -> float:
        """After the last step Trainer may still load the best model, or upload."""
        kind = phase if phase in ("evaluate", "save") else "step"
        if self.usual is None or is_over or kind not in self._longest:
            return max(_UNTRIED * self._least, _TIMES_USUAL * (self._first or 0))
        return max(self._least, _TIMES_USUAL * self.usual, _TIMES_LONGEST * self._longest[kind])
