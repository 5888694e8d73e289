"""A loss that stays finite, and far above where it began or where it has been."""

import math
import statistics
from collections import deque

from observatory.core.events import Event, Interval, RunEnd
from observatory.core.findings import Finding, finding

_FIRST = 3  # steps, whose largest loss is where the run began
_STEPS, _FACTOR = 16, 20
_STEPS_AT_THE_END, _FACTOR_AT_THE_END = 4, 1000
_LEAST_START, _LEAST_LOSS = 1e-3, 1.0  # a distance from a reference model begins at nearly 0, and is meant to grow
# A language model's loss seldom passes that of guessing, so it cannot grow by those factors. It collapses to about the
# entropy of its tokens, which is above the loss of any other data.
_COLLAPSED, _MOST_PER_TOKEN, _COLLAPSED_STEPS = 5.0, 30.0, 64


class Collapse:
    """Of a model of text, whose loss has doubled to that of knowing no context, and has stopped falling there."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_STEPS)
        self._high: deque[float] = deque(maxlen=_COLLAPSED_STEPS)
        self.lowest = math.inf  # that the loss has stayed under for some steps

    def level_after(self, loss: float) -> float | None:
        self._recent.append(loss)
        if len(self._recent) >= _FIRST:
            self.lowest = min(self.lowest, max(self._recent))
        if not max(2 * self.lowest, _COLLAPSED) < loss < _MOST_PER_TOKEN:
            self._high.clear()
            return None
        self._high.append(loss)
        if len(high := list(self._high)) < _COLLAPSED_STEPS:
            return None
        level = statistics.median(high[-_STEPS:])
        return level if level > 0.95 * statistics.median(high[:_STEPS]) else None  # a new language is being learned


class Divergence:
    def __init__(self) -> None:
        self._first: list[float] = []
        self._recent: deque[tuple[int, float]] = deque(maxlen=_STEPS)
        self._size = self._steps = 0
        self._collapse, self._is_done = Collapse(), False

    def detect(self, event: Event) -> Finding | None:
        if self._is_done:
            return None
        if isinstance(event, RunEnd) and len(self._recent) >= _STEPS_AT_THE_END:
            return self._judge(list(self._recent)[-_STEPS_AT_THE_END:], max(self._first[:2]), _FACTOR_AT_THE_END)
        if not isinstance(event, Interval) or event.kind != "step" or not math.isfinite(event.loss or math.nan):
            return None
        loss, size = event.loss or 0.0, event.tokens or event.samples or 0
        self._is_done = loss < 0  # a ratio then means nothing
        if event.tokens and (level := self._collapse.level_after(loss)):
            message = f"The loss was under {self._collapse.lowest:.4g}, and has been about {level:.4g}"
            return self._finding(f"{message} for the last {_COLLAPSED_STEPS} steps.", event.step, loss)
        if len(self._first) < _FIRST:
            self._first.append(loss)
            self._size = max(self._size, size)
            return None
        self._steps += 1
        self._recent.append((event.step, loss))
        factor = _FACTOR * max(size / self._size if self._size else 1, 1)  # a summed loss grows with the batch
        if self._steps == _STEPS:  # the first update may have done it. One loss tells as much as the noise allows.
            losses = [loss for _, loss in self._recent]
            noise = min(statistics.median(losses) / min(losses), 1e6) if min(losses) > 0 else math.inf
            if found := self._judge(list(self._recent), self._first[0], factor * noise**4):
                return found
        if self._steps >= _STEPS and loss > factor * (start := max(self._first)):
            return self._judge(list(self._recent), start, factor)
        return None

    def _judge(self, recent: list[tuple[int, float]], start: float, factor: float) -> Finding | None:
        least = min(loss for _, loss in recent)
        if start < _LEAST_START or least <= max(factor * start, _LEAST_LOSS):
            return None
        message = f"The loss began at {self._first[0]:.4g}, and has been above {least:.4g} since step {recent[0][0]}."
        return self._finding(message, *recent[-1])

    def _finding(self, message: str, step: int, loss: float) -> Finding:
        self._is_done = True
        return finding(
            "training-diverged",
            step,
            message,
            "Nothing was changed, and the run was not stopped.",
            advice="Lower learning_rate or lengthen the warmup, and start again or from a checkpoint before the rise.",
            first_loss=self._first[0],
            loss=loss,
        )
