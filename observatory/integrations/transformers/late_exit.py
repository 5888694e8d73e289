"""Ends the run of a callback that was added with `add_callback`, whose first call of Trainer we could not wrap."""

import contextlib
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

from observatory.core.patching import Call
from observatory.engine.order import Stage
from observatory.integrations.transformers.targets import CALLBACK_EVENTS, TrainerStage

_IN_TRAINING = (Stage.FETCH, Stage.MICRO_BATCH, Stage.CLIP, TrainerStage.AFTER_STEP)


class UnseenError(Exception):
    """Stands for whatever ended such a call, if it passed through none of our hooks."""


class LateExit:
    """It can hear of an exception only as that leaves the outermost of the stages that the loop calls."""

    def __init__(self, is_training: bool, close: Call, is_retried: Callable[[BaseException], bool]) -> None:
        self._close, self._is_retried, self._depth = close, is_retried, 0
        self._last = TrainerStage.TRAIN_END_CALLBACKS if is_training else TrainerStage.METRICS_CALLBACKS
        self.stages: tuple[Enum, ...] = (*(_IN_TRAINING if is_training else [Stage.EVAL_BATCH]), *CALLBACK_EVENTS)

    def around(self, stage: Enum, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        try:
            with self.nested():
                result = call(*args, **kwargs)
        except BaseException as error:
            if not (self._depth or self._is_retried(error)):
                self._close(error)
            raise
        if stage is self._last:
            self._close()
        return result

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
