"""The last remedy: a micro-batch in parts, each weighed so that the gradient stays that of the whole."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from observatory.compat.torch import BatchNorm
from observatory.core.oom import is_oom
from observatory.core.patching import Call
from observatory.core.signals import reraise_if_signalled
from observatory.distributed import ranks
from observatory.engine.loop import TrainingLoop
from observatory.memory.failure import Failure
from observatory.memory.gauges import Gauges
from observatory.memory.remedies import loss_terms, splitting
from observatory.memory.remedies.remedy import Remedy
from observatory.memory.trial_loss import trial_loss
from observatory.probes.batches import rows_of
from observatory.snapshots.random_state import capture_random
from observatory.snapshots.snapshot import restoring

TALKS = "its forward pass or its loss talks to the other ranks"
_NO_WEIGHING = "its loss is not a sum or mean over rows, or the few rows that fit do not show it"
_CHANGED = "its loss has gained or lost a term since it was shown to be a sum or mean over rows"


def find_weighing(loop: TrainingLoop, batch: Any, loss_of: Callable[[Any], torch.Tensor]) -> splitting.Weighing | None:
    coarse = loop.uses_autocast or any(weight.itemsize < 4 for weight in loop.model.parameters())
    coarse = coarse or (loop.device.type == "cuda" and torch.get_float32_matmul_precision() != "highest")
    is_users = loop.user_code.in_loss() is not None
    with restoring(capture_random(loop.device)), torch.no_grad():
        return splitting.find_weighing(batch, lambda part: float(loss_of(part)), loop.shifts_labels, coarse, is_users)


class Split(Remedy):
    switch = "split"
    label = "splitting the micro-batch"
    exact = False

    def __init__(self, gauges: Gauges, loop: TrainingLoop, batch: Callable[[], Any]) -> None:
        """`batch` gives the micro-batch under way."""
        super().__init__(gauges)
        self._loop, self._batch = loop, batch
        self._weighing: splitting.Weighing | None = None
        self._outline: list[str] | None = None
        self._is_provisional = self._has_changed = False
        self.parts = 1

    def obstacle(self, failure: Failure) -> str | None:
        loop, batch = self._loop, self._batch()
        if self._has_changed:
            return _CHANGED
        if obstacle := splitting.obstacle(batch):
            return obstacle
        if self._weighing and self.parts >= (rows_of(batch) or 1):
            return "it is down to single rows"
        if any(isinstance(m, BatchNorm) and m.training for m in loop.model.modules()):
            return "BatchNorm works across the batch"
        if not loop.strategy.is_alone and (code := loop.user_code.in_forward()):
            return f"{code} may talk to the other ranks"
        if code := loop.user_code.in_batches():
            return f"{code} makes its own batches"
        return None if self._weighing else self._try_loss(batch)

    def _try_loss(self, batch: Any) -> str | None:
        weighing, talks = ranks.alone(lambda: self._find_weighing(batch))
        self._weighing, self._is_provisional = None if talks else weighing, splitting.has_like_rows(batch)
        return TALKS if talks else None if weighing else _NO_WEIGHING

    def _find_weighing(self, batch: Any) -> splitting.Weighing | None:
        loss_of = functools.partial(trial_loss, self._loop)
        try:
            self._outline = loss_terms.outline_if_rowwise(batch, loss_of)
        except Exception as error:  # a row may be half a pair
            reraise_if_signalled(error)
            is_oom(error)  # which counts it as seen
            return None
        return find_weighing(self._loop, batch, loss_of) if self._outline else None

    def weighing(self, weight: float, parts: int) -> Call:
        """A wrapper of the backward pass of a part that is about to run."""
        used_before = self.gauges.used()

        def backward(call: Call, loss: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
            if loss_terms.outline(loss) != self._outline:  # the micro-batch is then tried whole again
                self._weighing, self._has_changed = None, True
                raise torch.OutOfMemoryError(f"The micro-batch does not fit and cannot be split: {_CHANGED}.")
            self.saved_bytes = max(self.gauges.used() - used_before, 0) * (parts - 1)
            if weight != 1:  # on the gradient, so that the graph still shows what the loop did to the loss
                loss.register_hook(lambda gradient: gradient * weight)
            return call(loss, *args, **kwargs)

        return backward

    def engage(self) -> None:
        self.parts *= 2

    def lift(self) -> None:
        self.parts //= 2

    def describe(self) -> str:
        return f"each micro-batch in {self.parts} parts"

    def cut(self, batch: Any) -> list[tuple[Any, float]]:
        """A part without a label has nothing to add, and a mean over it is NaN."""
        if self.parts == 1 or self._weighing is None or splitting.obstacle(batch):
            return [(batch, 1.0)]
        if self._is_provisional and not splitting.has_like_rows(batch):
            self._try_loss(batch)
            return self.cut(batch)
        parts = splitting.cut(batch, self.parts)
        return [(part, w) for part, w in zip(parts, splitting.weights(parts, self._weighing), strict=True) if w]
