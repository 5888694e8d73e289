"""Further forward passes, which leave no trace, and show how a loss depends on its window and on its rows."""

import math
from typing import Any

import torch

from observatory.core.patching import temporarily
from observatory.core.signals import reraise_if_signalled
from observatory.probes.batches import rows_of
from observatory.remedies import splitting
from observatory.remedies.buffers import BufferBackup
from observatory.remedies.random_state import capture_random
from observatory.runtime import ranks
from observatory.trainer import adapter

_ROWS = 2  # BatchNorm takes no fewer
_REPEATS = (1, 2, 3)  # with only two, dropout or a contrastive loss could fit by chance
_TOLERANCE = 0.05


class Trials:
    def __init__(self, trainer: Any, buffers: BufferBackup, items: Any, window: int, compiles: bool) -> None:
        self._trainer, self._buffers, self._items, self._window = trainer, buffers, items, window
        self._compiles = compiles

    def fixed_share(self, batch: Any) -> float | None:
        """The share of the loss that does not shrink as its window grows. None if this batch cannot tell."""
        first, second = (self._loss(batch, scale) for scale in (1, 2))
        return 2 * second / first - 1 if math.isfinite(first) and first else None

    def grows_with_rows(self, batch: Any) -> bool | None:
        """Repeating the rows multiplies a sum, and leaves a mean as it is. None if it does neither.

        Other rows can fail on one rank only, so these passes may begin no collective.
        """
        if adapter.is_sharded(self._trainer) or splitting.obstacle(batch, least_rows=1):
            return None
        rows = list(range(min(rows_of(batch) or 1, _ROWS)))
        try:
            losses, _ = ranks.alone(lambda: [self._loss(splitting.taken(batch, rows * times)) for times in _REPEATS])
        except Exception as error:
            reraise_if_signalled(error)
            return None
        if _are_alike([loss / times for loss, times in zip(losses, _REPEATS, strict=True)]):
            return True
        return False if _are_alike(losses) else None

    def _loss(self, batch: Any, scale: int = 1) -> float:
        """As if the window were `scale` times as long."""
        trainer, args = self._trainer, self._trainer.args
        random = capture_random(args.device)
        try:
            with (
                self._buffers.preserved(trainer.model),
                temporarily(args, gradient_accumulation_steps=args.gradient_accumulation_steps * scale),
                temporarily(trainer, current_gradient_accumulation_steps=self._window * scale),
            ):
                count = None if self._items is None else torch.as_tensor(self._items).flatten()[0] * scale
                return float(adapter.loss_without_trace(trainer, batch, count, self._compiles))
        finally:
            random.restore()


def _are_alike(losses: list[float]) -> bool:
    return all(abs(loss - losses[0]) < _TOLERANCE * abs(losses[0]) for loss in losses)
