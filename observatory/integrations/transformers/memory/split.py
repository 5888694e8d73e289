"""The last remedy: a micro-batch in parts, each weighed so that the gradient stays that of the whole."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from observatory.core.oom import is_oom
from observatory.core.signals import reraise_if_signalled
from observatory.distributed import ranks
from observatory.integrations.transformers import adapter
from observatory.integrations.transformers.memory.training_loss import training_loss
from observatory.memory.failure import Failure
from observatory.memory.gauges import Gauges
from observatory.memory.remedies import loss_terms, splitting
from observatory.memory.remedies.remedy import Remedy
from observatory.probes.batches import rows_of
from observatory.snapshots.random_state import capture_random

TALKS = "its forward pass or its loss talks to the other ranks"
_NO_WEIGHING = "its loss is not a sum or mean over rows, or the few rows that fit do not show it"
_CHANGED = "its loss has gained or lost a term since it was shown to be a sum or mean over rows"


def has_own_loss(trainer: Any) -> bool:
    return adapter.overrides(trainer, "compute_loss") or trainer.compute_loss_func is not None


def find_weighing(trainer: Any, batch: Any, loss_of: Callable[[Any], torch.Tensor]) -> splitting.Weighing | None:
    model, args = trainer.model, trainer.args
    causal = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    shifts = any(type(module).__name__ in causal for module in model.modules())
    coarse = args.bf16 or args.fp16 or any(weight.itemsize < 4 for weight in model.parameters())
    coarse = coarse or (args.device.type == "cuda" and torch.get_float32_matmul_precision() != "highest")
    random = capture_random(args.device)
    try:
        with torch.no_grad():
            return splitting.find_weighing(
                batch, lambda part: float(loss_of(part)), shifts, coarse, has_own_loss(trainer)
            )
    finally:
        random.restore()


class Split(Remedy):
    switch = "split"
    label = "splitting the micro-batch"
    exact = False

    def __init__(self, gauges: Gauges, trainer: Callable[[], Any], batch: Callable[[], tuple[Any, Any]]) -> None:
        """`batch` gives the micro-batch under way, and its `num_items_in_batch`."""
        super().__init__(gauges)
        self._trainer, self._batch = trainer, batch
        self._weighing: splitting.Weighing | None = None
        self._outline: list[str] | None = None
        self._is_provisional = self._has_changed = False
        self.parts = 1

    def obstacle(self, failure: Failure) -> str | None:
        trainer, batch = self._trainer(), self._batch()[0]
        if self._has_changed:
            return _CHANGED
        if obstacle := splitting.obstacle(batch):
            return obstacle
        if self._weighing and self.parts >= (rows_of(batch) or 1):
            return "it is down to single rows"
        if any(isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training for m in trainer.model.modules()):
            return "BatchNorm works across the batch"
        if trainer.args.world_size > 1 and adapter.overrides(trainer, "compute_loss"):
            return "this Trainer's compute_loss may talk to the other ranks"
        if adapter.overrides(trainer, "_prepare_inputs"):
            return "this Trainer makes its own batches"
        return None if self._weighing else self._try_loss(batch)

    def _try_loss(self, batch: Any) -> str | None:
        weighing, talks = ranks.alone(lambda: self._find_weighing(batch))
        self._weighing, self._is_provisional = None if talks else weighing, splitting.has_like_rows(batch)
        return TALKS if talks else None if weighing else _NO_WEIGHING

    def _find_weighing(self, batch: Any) -> splitting.Weighing | None:
        loss_of = functools.partial(training_loss, self._trainer(), self._batch()[1])
        try:
            self._outline = loss_terms.outline_if_rowwise(batch, loss_of)
        except Exception as error:  # a row may be half a pair
            reraise_if_signalled(error)
            is_oom(error)  # which counts it as seen
            return None
        return find_weighing(self._trainer(), batch, loss_of) if self._outline else None

    def check(self, loss: torch.Tensor) -> None:
        """Of a part, before its backward pass. If it raises, the micro-batch is tried whole again."""
        if loss_terms.outline(loss) != self._outline:
            self._weighing, self._has_changed = None, True
            raise torch.OutOfMemoryError(f"The micro-batch does not fit and cannot be split: {_CHANGED}.")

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
