"""Finds out, once in a long run, whether recomputing a few layers is quicker than offloading their activations."""

import math
import statistics

from observatory.engine.loop import TrainingLoop
from observatory.memory.failure import Failure
from observatory.memory.offloaded_layers import OffloadedLayers
from observatory.memory.training_remedies import TrainingRemedies

_STEPS = 5  # that are timed with each
_WORTHWHILE = 50  # steps that remain
_CLEARLY = 0.97  # of offloading's time. In a tie, the layers' code had better run once.


class RecomputeTrial:
    def __init__(self, loop: TrainingLoop) -> None:
        self._loop = loop
        self._offloading: list[float] = []
        self._recomputing: list[float] | None = None
        self._needs: dict[int, int] = {}  # what offloading had learnt
        self._is_over = False

    def after_step(self, remedies: TrainingRemedies, offload: OffloadedLayers, seconds: float) -> None:
        """`seconds` are for each element of the batch, of a step that was not replayed."""
        if self._is_over:
            return
        if self._recomputing is not None:
            self._recomputing.append(seconds)
            self._judge(remedies, offload, self._recomputing)
        elif offload.shortfall and offload.bytes_per_layer > 0:
            self._offloading.append(seconds)
            if len(self._offloading) >= _STEPS:
                self._begin(remedies, offload)

    def _begin(self, remedies: TrainingRemedies, offload: OffloadedLayers) -> None:
        failure = Failure("forward", False, offload.shortfall, None)
        self._is_over = self._loop.max_steps - self._loop.global_step < _WORTHWHILE or not self._is_safe(
            remedies, failure
        )
        if not self._is_over:
            remedies.recompute(
                min(math.ceil(offload.shortfall / offload.bytes_per_layer), len(offload.layers)), failure
            )
            self._needs, offload.needs, self._recomputing = offload.needs, {}, []

    def _is_safe(self, remedies: TrainingRemedies, failure: Failure) -> bool:
        """The run lives without it, so it is for layers that are written for it, where a replay can take it back."""
        checkpointing, code = remedies.checkpointing, self._loop.user_code
        if checkpointing not in remedies.stack.remedies or checkpointing.obstacle(failure):
            return False
        is_stock = self._loop.strategy.is_alone and not code.in_micro_batch()
        return is_stock and checkpointing.is_built_in and not checkpointing.caveat()

    def _judge(self, remedies: TrainingRemedies, offload: OffloadedLayers, recomputing: list[float]) -> None:
        if not remedies.checkpointing.limit:  # an error has had its say
            self._is_over = True
        elif len(recomputing) >= _STEPS:
            self._is_over = True
            if statistics.median(recomputing) > _CLEARLY * statistics.median(self._offloading):
                remedies.stack.release(remedies.checkpointing)
                offload.needs = self._needs
