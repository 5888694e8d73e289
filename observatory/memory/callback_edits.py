"""Notices what callbacks change within a step, since a replay calls none of them."""

from collections.abc import Iterable
from typing import Any

import torch

from observatory.compat.torch import version_of
from observatory.core.patching import Call
from observatory.engine.loop import TrainingLoop, optimized_parameters
from observatory.engine.order import Stage

_Versions = list[tuple[int, int]]
_EVENTS = {Stage.STEP_START_CALLBACKS: "on_step_begin", Stage.MICRO_BATCH_CALLBACKS: "on_substep_end"}


class CallbackEdits:
    def __init__(self, loop: TrainingLoop) -> None:
        self._loop = loop
        self.seen: str | None = None  # what, and in which event. It is cleared when a step starts.

    def watching(self, stage: Stage, call: Call) -> Any:
        if self.seen:
            return call()
        before, result = self._state(stage), call()
        if changed := [what for what, versions in self._state(stage).items() if versions != before[what]]:
            self.seen = f"{changed[0]} in {_EVENTS[stage]}"
        return result

    def _state(self, stage: Stage) -> dict[str, _Versions]:
        weights = optimized_parameters(self._loop)
        state = {"the gradients": _versions(weight.grad for weight in weights)}
        if stage is not Stage.STEP_START_CALLBACKS:  # after which a replay begins
            state |= {"a weight": _versions(weights), "a buffer": _versions(self._loop.steps.buffers.listed())}
        return state


def _versions(tensors: Iterable[torch.Tensor | None]) -> _Versions:
    return [(id(tensor), version_of(tensor)) for tensor in tensors if tensor is not None]
