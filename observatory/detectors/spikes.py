"""A loss that leaps far above its own noise, and falls again."""

import math
import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from observatory.core.events import Event, Interval, RunEnd
from observatory.core.findings import Finding, Repeats, finding
from observatory.core.text import listed

_WINDOW, _LEAST_STEPS = 128, 24
_LAG, _STRIDE = 4, 16  # steps: a spike may take some to build up, and the limit is worked out only now and then
_SPREADS = 6  # of the distance from the median to the 90th percentile, in logarithms
_PAST_THE_TAIL = 10
_PATIENCE = 64  # steps. A loss that stays up for longer has met other data, or has diverged.
_RARE = 3  # spikes. Further ones are taken to be part of the noise.
_AFTER_RESTART = 32  # steps, after the learning rate has leapt
_MOST_ROWS = 1024


@dataclass
class _Rise:
    step: int
    loss: float
    rows: list[int] | None
    losses: list[float]


class LossSpikes:
    def __init__(self) -> None:
        self.rows_of: Callable[[int], list[int] | None] = lambda step: None
        self._losses: deque[float] = deque(maxlen=_WINDOW + _LAG)
        self._limit, self._usual, self._first = math.inf, 0.0, 0.0
        self._rise: _Rise | None = None
        self._repeats = Repeats()
        self._due, self._rate, self._quiet_until, self._samples = 0, math.inf, 0, 0

    def detect(self, event: Event) -> Finding | None:
        if isinstance(event, RunEnd):  # with no time left to fall
            return self._finding(self._rise) if self._rise and len(self._rise.losses) <= 2 else None
        if not isinstance(event, Interval) or event.kind != "step" or event.loss is None:
            return None
        if "loss_2" in event.values:  # a second optimizer's. A GAN's two losses swing by design.
            return None
        if event.learning_rate is not None:
            if event.learning_rate > 2 * self._rate and self._limit < math.inf:
                self._quiet_until = event.step + _AFTER_RESTART
            self._rate = event.learning_rate
        is_short, self._samples = 2 * (event.samples or math.inf) <= self._samples, event.samples or 0
        if is_short or not math.isfinite(event.loss):  # an epoch's last few rows are noisier
            return None
        if self._rise:
            return self._follow(self._rise, event.loss)
        if event.loss > self._limit and event.step > self._quiet_until:
            self._rise = _Rise(event.step, event.loss, self.rows_of(event.step), [event.loss])
        else:
            self._note(event.loss)
        return None

    def _follow(self, rise: _Rise, loss: float) -> Finding | None:
        has_fallen = loss < math.sqrt(self._usual * rise.loss)
        rise.losses.append(loss)
        if not has_fallen and len(rise.losses) <= _PATIENCE:
            return None
        self._rise = None
        found = self._finding(rise) if has_fallen else None
        if not has_fallen or loss > self._limit or self._repeats.count >= _RARE:
            self._losses.extend([*rise.losses, *[loss] * _LAG])
            self._set_limit()
        return found

    def _note(self, loss: float) -> None:
        self._losses.append(loss)
        self._due -= 1
        if self._due <= 0 and len(self._losses) >= _LEAST_STEPS + _LAG:
            self._set_limit()
        elif self._limit < math.inf and len(self._losses) > _LAG:
            self._limit = max(self._limit, 2 * self._losses[-_LAG - 1])

    def _set_limit(self) -> None:
        self._due, losses = _STRIDE, sorted(list(self._losses)[:-_LAG])
        self._usual = statistics.median(losses)
        self._first = self._first or self._usual
        if losses[0] <= 0:  # as in reinforcement learning: a ratio means nothing
            self._limit = math.inf
            return
        high, largest = losses[len(losses) * 9 // 10], losses[-1]
        noise = self._usual * min(high / self._usual, 1e6) ** _SPREADS
        if len(losses) >= _WINDOW // 2:  # small batches have a wide spread, but it may be seen to end
            noise = min(noise, _PAST_THE_TAIL * largest * min(largest / high, 1e6) ** 3)
        has_converged = self._usual < self._first / 10  # one hard row then multiplies the loss
        self._limit = max(noise, 2 * largest, 2 * self._first * has_converged)

    def _finding(self, rise: _Rise) -> Finding | None:
        if not self._repeats.speaks():
            return None
        rows = f" Its rows have the indices {listed([str(row) for row in rise.rows], 8)}." if rise.rows else ""
        return finding(
            "loss-spike",
            rise.step,
            f"The loss was {rise.loss:.4g}, where {self._usual:.4g} is usual.{rows}",
            "Nothing was changed.",
            loss=rise.loss,
            usual_loss=self._usual,
            rows=rise.rows and rise.rows[:_MOST_ROWS],
            occurrences=self._repeats.count,
        )
