"""Notes, as the loader runs, what a checkpoint will need in order to resume exactly."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from observatory.core.patching import Call, Patches
from observatory.core.signals import reraise_if_signalled
from observatory.integrations.accelerate.dataloader import DataloaderInfo
from observatory.integrations.accelerate.fast_forward import FastForward
from observatory.snapshots.random_state import RandomState, capture_random

Mark = tuple[RandomState | None, Any, dict[str, Any] | None]  # and the states of a stream, and of the data's generators
_NONE: Mark = None, None, None


class ReadAhead:
    """accelerate reads the first batch of a step during the step before. A checkpoint's state is too late for it."""

    def __init__(self, loader: DataloaderInfo, accumulation: int, progress: Callable[[], int]) -> None:
        """`progress` grows when the batches that have been fetched are trained on."""
        self._earlier = self._latest = _NONE
        self._progress, self._marked_after = progress, 0
        self.forward: FastForward | None = None
        self._loader, self._window = loader, accumulation * loader.stride
        self._with_state = loader.stream_keeps_state

    def hook(self, patches: Patches, is_loop_reading: Callable[[], bool] = lambda: True) -> None:
        if self._loader.prepared and self._loader.is_known:
            self._is_loop_reading = is_loop_reading
            patches.wrap(self._loader.base, "__iter__", self._iterate)

    @property
    def mark(self) -> Mark:
        """As it was at the last update."""
        return self._latest if self._marked_after < self._progress() else self._earlier

    def _iterate(self, call: Call) -> Iterator[Any]:
        if not self._is_loop_reading():  # a callback may look at a batch too
            return call()  # type: ignore[no-any-return]
        self._earlier = self._latest = _NONE
        forward, self.forward = self.forward, None
        return self._marking(call(), forward) if forward or not self._loader.workers else call()

    def _marking(self, batches: Iterator[Any], forward: FastForward | None) -> Iterator[Any]:
        due = self._window + (forward.reread * self._loader.stride if forward else 0)
        if self._loader.workers:  # which draw from generators of their own
            due = 0
        own, window = self._loader.data_generators or None, self._window
        if forward:
            forward.before_read(0)
        for index, batch in enumerate(batches, 1):  # the index of the next
            yield batch
            if forward:
                forward.before_read(index)
            if index == due:
                due += window
                self._earlier, self._marked_after = self._latest, self._progress()
                stream = self._stream_state() if self._with_state else None
                self._latest = capture_random(), stream, own.states() if own else None

    def _stream_state(self) -> Any:
        try:
            return copy.deepcopy(self._loader.holder.dataset.state_dict())
        except Exception as error:  # the stream is then read again on a resume
            reraise_if_signalled(error)
            self._with_state = False
            return None
