"""Shares the dataset indices of each step, and shows the checks some batches before they leave the host."""

import threading
import weakref
from typing import Any

from observatory.compat import dataloader as compat
from observatory.core.patching import Call, Patches, Shared
from observatory.engine.order import Stage
from observatory.engine.rows import HostBatch, HostBatches, Source, StepRows
from observatory.engine.training_plugin import TrainingPlugin
from observatory.integrations.torch.rows.reading import Reading
from observatory.probes.batches import rows_of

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
        self._is_fetching = False
        self._batches_shown = self._rows_shown = self._step_shown = 0
        self.patches.on_undo(self._let_go)

    def on_train_start(self) -> None:
        self._rows = self.share(StepRows(), self.train_patches)
        self.run.worker.spikes.rows_of = self._rows.of
        self._reading: Reading | None = None  # that the loop has last read from
        self._unfollowed = 0  # batches of this epoch that came by another way
        _taps[self] = threading.get_ident()
        _ITERATORS.hold(self.train_patches)
        self.wrap(Stage.FETCH, self._fetch, self.train_patches)

    def on_epoch_start(self) -> None:
        self._reading, self._unfollowed = None, 0
        if (kept := compat.persistent_iterator(loader := self.loop.train_loader)) is not None:
            self.follow(kept, loader)

    def follow(self, iterator: compat.Iterator, loader: Any) -> None:
        own = self.loop.train_loader
        if loader.dataset is getattr(own, "dataset", None) and iterator not in self._hooks:
            Reading(loader, own, self._on_batch).hook(iterator, self._hooks.setdefault(iterator, Patches()))

    def _let_go(self) -> None:
        _taps.pop(self, None)
        for patches in list(self._hooks.values()):
            patches.undo()

    def _fetch(self, call: Call, iterator: Any, count: int) -> Any:
        self._is_fetching = True
        try:
            result = call(iterator, count)
        finally:
            self._is_fetching = False
        if self._reading is None:  # not a DataLoader's. The checks pass over what is on a device.
            for batch in result[0]:
                self._show(batch, self._unfollowed, Source())
                self._unfollowed += 1
        elif indices := self._reading.take(len(result[0])):
            self._rows.add(self.steps.meter.step, indices)
        return result

    def _on_batch(self, reading: Reading, batch: Any) -> None:
        if self._is_fetching:  # an evaluation or a callback may read the same dataset
            self._reading = reading
            if self._batches.listeners:
                self.guarded(self._show, batch, reading.position, reading.source, reading.worker)

    def _show(self, batch: Any, position: int, source: Source, worker: int | None = None) -> None:
        if self._batches_shown < _FIRST_BATCHES or self._rows_shown < _FIRST_ROWS:
            self._batches_shown += 1
            self._rows_shown += rows_of(batch) or 1
        elif not self.steps.is_sampled or self._step_shown == self.steps.meter.step:
            return
        self._step_shown = self.steps.meter.step
        for listener in self._batches.listeners:
            listener(HostBatch(batch, position, source, worker))
