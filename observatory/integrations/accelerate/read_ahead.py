"""Notes, as the loader runs, what a checkpoint will need in order to resume exactly."""

import copy
from collections.abc import Iterator
from typing import Any

from observatory.core.patching import Call, Patches
from observatory.core.signals import reraise_if_signalled
from observatory.engine.epoch_tracker import EpochTracker
from observatory.integrations.accelerate.dataloader import DataloaderInfo
from observatory.integrations.accelerate.fast_forward import FastForward
from observatory.probes.timeline import Timeline
from observatory.snapshots.random_state import RandomState, capture_random

Mark = tuple[RandomState | None, Any, dict[str, Any] | None]  # and the states of a stream, and of the data's generators
_NONE: Mark = None, None, None


class ReadAhead:
    """accelerate reads the first batch of a step during the step before. A checkpoint's state is too late for it."""

    def __init__(
        self, loader: DataloaderInfo, tracker: EpochTracker, timeline: Timeline, patches: Patches | None
    ) -> None:
        self._earlier = self._latest = _NONE
        self._tracker, self._marked_after = tracker, 0  # updates
        self._timeline = timeline
        self.forward: FastForward | None = None
        self._loader, self._window = loader, tracker.config.accumulation * loader.stride
        self._with_state = loader.stream_keeps_state
        if patches and loader.prepared and loader.is_known:
            patches.wrap(loader.base, "__iter__", self._iterate)

    @property
    def mark(self) -> Mark:
        """As it was at the last update."""
        return self._latest if self._marked_after < self._tracker.updates else self._earlier

    def _iterate(self, call: Call) -> Iterator[Any]:
        if self._timeline.phase != "data":  # not the loop: a callback may look at a batch too
            return call()  # type: ignore[no-any-return]
        self._earlier = self._latest = _NONE
        forward, self.forward = self.forward, None
        return self._marking(call(), forward) if forward or not self._loader.workers else call()

    def _marking(self, batches: Iterator[Any], forward: FastForward | None) -> Iterator[Any]:
        due = self._window + (forward.reread * self._loader.stride if forward else 0)
        if self._loader.workers:  # which draw from generators of their own
            due = 0
        own, tracker, window = self._loader.data_generators or None, self._tracker, self._window
        if forward:
            forward.before_read(0)
        for index, batch in enumerate(batches, 1):  # the index of the next
            yield batch
            if forward:
                forward.before_read(index)
            if index == due:
                due += window
                self._earlier, self._marked_after = self._latest, tracker.updates
                stream = self._stream_state() if self._with_state else None
                self._latest = capture_random(), stream, own.states() if own else None

    def _stream_state(self) -> Any:
        try:
            return copy.deepcopy(self._loader.holder.dataset.state_dict())
        except Exception as error:  # the stream is then read again on a resume
            reraise_if_signalled(error)
            self._with_state = False
            return None
