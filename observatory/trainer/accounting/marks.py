"""Notes, as the loader runs, what a checkpoint will need in order to resume exactly."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from observatory.core.patching import Call, Patches
from observatory.remedies.random_state import RandomState
from observatory.trainer.accounting.fast_forward import FastForward
from observatory.trainer.accounting.loader import Loader


class Mark(NamedTuple):
    random: RandomState | None = None
    stream_state: Any = None


class ReadAhead:
    """accelerate reads the first batch of a step during the step before. A checkpoint's state is too late for it."""

    def __init__(self, loader: Loader, accumulation: int, patches: Patches | None) -> None:
        self.latest = Mark()
        self.forward: FastForward | None = None
        self._loader, self._window = loader, accumulation * loader.stride
        self._with_state = loader.stream_keeps_state
        if patches and loader.prepared and loader.is_known:
            patches.wrap(loader.base, "__iter__", self._iterate)

    def _iterate(self, call: Call) -> Iterator[Any]:
        self.latest = Mark()
        forward, self.forward = self.forward, None
        return self._marking(call(), forward)

    def _marking(self, batches: Iterator[Any], forward: FastForward | None) -> Iterator[Any]:
        start = forward.reread * self._loader.stride if forward else 0
        for index in itertools.count():
            if forward:
                forward.before_read(index)
            if index > start and (index - start) % self._window == 0 and not self._loader.workers:
                self.latest = Mark(RandomState.capture(), self._stream_state())
            try:
                yield next(batches)
            except StopIteration:
                return

    def _stream_state(self) -> Any:
        try:
            return copy.deepcopy(self._loader.holder.dataset.state_dict()) if self._with_state else None
        except Exception:  # the stream is then read again on a resume
            self._with_state = False
            return None
