"""Follows one iterator of a DataLoader, and pairs each batch with the indices that were drawn for it."""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from observatory.compat import dataloader as compat
from observatory.core.patching import Call, Patches
from observatory.engine.rows import Source, packed
from observatory.integrations.torch.rows.shares import splitter

_MOST_BATCHES = 4096  # that the workers read ahead
END = object()  # in place of a batch


class Reading:
    """The hooks hold the iterator weakly, so its workers end when they would without us."""

    def __init__(self, loader: Any, outer: Any, on_batch: Callable[["Reading", Any, bytes | None], object]) -> None:
        """`outer` is the loop's own loader, which may be accelerate's around that one of torch's.

        `on_batch` gets each batch as it is read, and the indices of the one that now reaches the loop.
        """
        is_stream, in_order = isinstance(loader.dataset, IterableDataset), getattr(loader, "in_order", True)
        self._reads_ahead = compat.is_prepared(outer)
        self.source = Source(loader.num_workers, self._reads_ahead or splitter(loader) is not None)
        self.worker: int | None = None
        self._names_workers = is_stream and loader.num_workers > 1
        self._has_indices = in_order and not (is_stream or compat.dispatches(outer))
        self._on_batch = on_batch
        self._begin()

    def hook(self, iterator: compat.Iterator, patches: Patches) -> None:
        patches.hook(iterator, compat.RESET, self._reset)
        patches.hook(iterator, compat.NEXT_BATCH, self._next_batch)
        if self._has_indices:
            patches.hook(iterator, compat.NEXT_INDICES, self._next_indices)
        if self._names_workers and hasattr(iterator, compat.FROM_WORKER):
            patches.hook(iterator, compat.FROM_WORKER, self._from_worker)

    def _begin(self) -> None:
        self._drawn: deque[bytes | None] = deque(maxlen=_MOST_BATCHES)
        self._ahead: bytes | None = None
        self.position = -1

    def _reset(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._begin()
        return call(*args, **kwargs)

    def _next_indices(self, call: Call) -> Any:
        indices = call()
        self._drawn.append(packed(indices))
        return indices

    def _from_worker(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self.worker = args[1] if len(args) > 1 and isinstance(args[1], int) else None
        return call(*args, **kwargs)

    def _next_batch(self, call: Call) -> Any:
        try:
            batch = call()
        except StopIteration:
            last, self._ahead = self._ahead, None
            self._on_batch(self, END, last)
            raise
        finally:  # a script may catch a bad row's error and read on
            indices = self._drawn.popleft() if self._drawn else None
        if self._reads_ahead:
            indices, self._ahead = self._ahead, indices
        self.position += 1
        self._on_batch(self, batch, indices)
        return batch
