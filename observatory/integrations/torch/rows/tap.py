"""Shares the dataset indices of each step, and shows the checks some batches before they leave the host."""

import threading
import weakref
from collections import deque
from typing import Any

from observatory.compat import dataloader as compat
from observatory.core.patching import Call, Patches, Shared
from observatory.engine.order import Stage
from observatory.engine.rows import HostBatch, HostBatches, Source, StepRows
from observatory.engine.training_plugin import TrainingPlugin
from observatory.integrations.torch.rows.reading import END, Reading
from observatory.probes.batches import rows_of, shallow_copy

_FIRST_BATCHES, _FIRST_ROWS = 64, 256  # the checks see each batch until there have been both
_taps: dict["RowTap", int] = {}  # with the thread of each


def _new_iterator(call: Call, iterator: compat.Iterator, loader: Any, *args: Any, **kwargs: Any) -> None:
    call(iterator, loader, *args, **kwargs)
    for tap, thread in list(_taps.items()):
        if thread == threading.get_ident():
            tap.guarded(tap.follow, iterator, loader)


# On the class, since the loop may read from a copy of its loader, as after a resume.
_ITERATORS = Shared(lambda patches: patches.wrap_class(compat.Iterator, "__init__", _new_iterator))


class RowTap(TrainingPlugin):
    title = "Following the rows of each step"

    def on_attach(self) -> None:
        self._batches = self.share(HostBatches())
        self._hooks: weakref.WeakKeyDictionary[compat.Iterator, Patches] = weakref.WeakKeyDictionary()
        self._held: deque[HostBatch] = deque(maxlen=2)  # the script's batch, and one that was read ahead
        self._timeline, self._is_early = self.run.timeline, True
        self._delivered: list[bytes] | None = None  # within `_fetch`: the indices of each batch
        self._batches_shown = self._rows_shown = self._step_shown = 0
        self.patches.on_undo(self._let_go)

    def on_train_start(self) -> None:
        self._rows = self.share(StepRows(), self.train_patches)
        self.run.worker.spikes.rows_of = self._rows.of
        self._unfollowed = 0  # batches of this epoch that came by another way
        self._is_trained_on, self._epoch_began = self._batches.loader_is_known, -1
        self._thread = _taps[self] = threading.get_ident()
        _ITERATORS.hold(self.train_patches)
        self._until_followed = Patches()
        self.train_patches.on_undo(self._until_followed.undo)
        self.wrap(Stage.FETCH, self._fetch, self._until_followed)

    def on_epoch_start(self) -> None:
        self._unfollowed, self._is_trained_on = 0, self._batches.loader_is_known
        self._held.clear()
        if self._epoch_began == self.steps.tracker.updates:  # the loader before has led to no update
            self._rows.forget(self.steps.meter.step)
        self._epoch_began = self.steps.tracker.updates
        if (kept := compat.persistent_iterator(loader := self.loop.train_loader)) is not None:
            self.follow(kept, loader)

    def on_epoch_end(self) -> None:
        self._held.clear()

    def follow(self, iterator: compat.Iterator, loader: Any) -> None:
        own = self.loop.train_loader
        if loader.dataset is getattr(own, "dataset", None) and iterator not in self._hooks:
            Reading(loader, own, self._on_batch).hook(iterator, self._hooks.setdefault(iterator, Patches()))

    def _let_go(self) -> None:
        _taps.pop(self, None)
        for patches in list(self._hooks.values()):
            patches.undo()

    def _fetch(self, call: Call, iterator: Any, count: int) -> Any:
        """Only until a DataLoader has been read, so a steady step does without it."""
        delivered = self._delivered = list[bytes]()
        try:
            result = call(iterator, count)
        finally:
            self._delivered = None
        if delivered and result[0]:  # any before these were skipped by a resume
            self._rows.add(self.steps.meter.step, b"".join(delivered[-len(result[0]) :]))
            self._until_followed.undo()
        elif self._batches.loader_is_known:  # and not a DataLoader. The checks pass over what is on a device.
            for batch in result[0]:
                self._offer(batch, self._unfollowed, Source())
                self._unfollowed += 1
        return result

    def _on_batch(self, reading: Reading, batch: Any, indices: bytes | None) -> None:
        if self._timeline.phase != "data" or threading.get_ident() != self._thread:
            return  # an evaluation or a callback may read the same dataset
        if self._delivered is not None:
            self._delivered.append(indices or b"")
        elif indices:
            self._rows.add(self.steps.meter.step, indices)
        if (self._is_early or self.steps.is_sampled) and self._batches.listeners and batch is not END:
            self.guarded(self._offer, batch, reading.position, reading.source, reading.worker)

    def _offer(self, batch: Any, position: int, source: Source, worker: int | None = None) -> None:
        if not (self._is_early or (self.steps.is_sampled and self._step_shown != self.steps.meter.step)):
            return
        self._step_shown = self.steps.meter.step
        if self._is_trained_on:
            # Within the fetch, but no wait for data.
            self._timeline.during("other", self._show, HostBatch(batch, position, source, worker))
        else:
            self._held.append(HostBatch(shallow_copy(batch), position, source, worker))

    def on_before_backward(self) -> None:
        """Only now is it known that a script's loader is not that of an evaluation."""
        while self._held:
            self._is_trained_on = True
            self._show(self._held.popleft())

    def _show(self, batch: HostBatch) -> None:
        self._batches_shown += 1
        self._rows_shown += rows_of(batch.data) or 1
        self._is_early = self._batches_shown < _FIRST_BATCHES or self._rows_shown < _FIRST_ROWS
        for listener in self._batches.listeners:
            listener(batch)
