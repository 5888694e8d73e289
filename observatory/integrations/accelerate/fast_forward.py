"""Takes a data loader to a saved place, with the random numbers that an uninterrupted run would have drawn."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from observatory.compat.accelerate import is_exhausted
from observatory.compat.datasets import forget_starting_state
from observatory.compat.torch import DATALOADER_ITERATOR
from observatory.core.batch_config import BatchConfig
from observatory.core.patching import Patches
from observatory.data.dataloader_state import DataloaderState
from observatory.engine.epoch_tracker import Position
from observatory.integrations.accelerate.dataloader import DataloaderInfo
from observatory.snapshots.random_state import RandomState, capture_random


class _ResumedIterable:
    """Its first iteration is `first(inner)`. Persistent workers keep it, so later ones are whole."""

    def __init__(self, inner: Any, first: Callable[[Any], Iterator[Any]]) -> None:
        self._inner, self._first = inner, first

    def __iter__(self) -> Iterator[Any]:
        first, self._first = self._first, iter
        yield from first(self._inner)

    def __len__(self) -> int:
        return len(self._inner)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_inner":
            raise AttributeError(name)
        return getattr(self._inner, name)


class _ResumedStream(_ResumedIterable, IterableDataset[Any]):
    pass


def _skipping(inner: Any, *, upto: int, kept: int = 0, then: Callable[[], None] | None = None) -> Iterator[Any]:
    """Leaves out the items from index `kept` to `upto`."""
    items = iter(inner)
    yield from itertools.islice(items, kept)
    following = list(itertools.islice(items, upto - kept, upto - kept + 1))
    if then:
        then()
    yield from itertools.chain(following, items)


def _going_to_state(stream: Any, *, state: Any, kept: int) -> Iterator[Any]:
    """It runs after set_epoch(), which may put a stream back to its start."""
    if kept:
        yield from itertools.islice(stream, kept)
    stream.load_state_dict(state)
    yield from stream


def can_skip_rows(loader: DataloaderInfo, shape: BatchConfig) -> bool:
    """Whether the order of rows is one sequence, whatever the size of a batch."""
    if not loader.is_stream:
        return loader.shares_one_order(shape.world)
    return not loader.reads_own_shards(shape.world) and loader.workers <= 1


def workers_draws(
    loader: DataloaderInfo, saved: DataloaderState, position: Position, exact: bool
) -> tuple[bool, str | None]:
    """Whether to load the epoch's earlier rows again, and else why the workers' random numbers will be new.

    Their generators cannot be saved. Only running the user's code could tell whether they draw at all.
    """
    if not loader.workers:
        return False, None
    if loader.base.persistent_workers and position.epoch:
        return False, "Persistent workers cannot be taken back to their random state."
    if loader.is_stream or position.is_start:  # a stream is read again in any case
        return False, None
    if not (saved.ours and saved.epoch_order and position.batches):
        return False, "The checkpoint does not tell the workers' random state."
    return exact, None if exact else "exact=True draws the same ones, by loading the epoch's earlier rows again."


class FastForward:
    def __init__(self, loader: DataloaderInfo, saved: DataloaderState, position: Position, rereads: bool) -> None:
        """`rereads` is for rows that workers load, and that could otherwise be skipped by their indices."""
        self._loader, self._saved, self._position, self._rereads = loader, saved, position, rereads
        self._patches, self._until_read = Patches(), Patches()
        self._loaded = capture_random()  # as the loop has just loaded it from the checkpoint
        self._ahead = (loader.prepared and saved.ahead_random) or self._loaded
        self._restores: dict[int, RandomState] = {}
        self.reread = 0  # batches that are loaded and thrown away
        # accelerate fills up a short last batch from the first that it has read, so that one is read again.
        self._first_batches = int(position.batches > 0 and loader.fills_from_first_batch)
        self._prepare()

    def batches(self, iterate: Callable[[Any], Iterator[Any]] = iter) -> Iterator[Any]:
        start = self._saved.epoch_order
        (start.random if start else self._loaded).restore()
        self._until_read.undo()
        batches = iterate(self._loader.outer)
        for _ in itertools.islice(batches, self.reread):
            pass
        if not self._loader.prepared and self._loader.is_stream | bool(self.reread):
            self._loaded.restore()
        try:
            first = list(itertools.islice(batches, 1))
        except (ValueError, TypeError):
            if not (self._loader.dispatches and is_exhausted(self._loader.outer)):
                raise
            first = []  # that is how accelerate's dispatcher says that nothing is left
        if self._restores or not first:  # the data ended early, or another rank does the reading
            self._restores.clear()
            self._loaded.restore()
        self._patches.undo()
        if first:
            yield first.pop()
        yield from batches

    def before_read(self, index: int) -> None:
        """Called before the torch loader under accelerate's reads its batch `index`."""
        if state := self._restores.pop(index, None):
            state.restore()
            self._loader.data_generators.load(self._saved.data_generators)

    def cancel(self) -> None:
        self._until_read.undo()
        self._patches.undo()

    def _prepare(self) -> None:
        loader, position = self._loader, self._position
        if loader.is_stream:
            self._prepare_stream()
        else:
            self._prepare_indices()
        if loader.prepared:
            first = self.reread * loader.stride
            self._restores[first + loader.stride] = self._loaded
            if loader.is_stream or (position.batches and self.reread):
                self._restores[first] = self._ahead
        else:  # the loop makes an iterator that it will not use, which would draw a seed and set workers going
            self._until_read.set(loader.base, DATALOADER_ITERATOR, lambda: iter(()))
            self._until_read.set(loader.base, "persistent_workers", False)

    def _prepare_indices(self) -> None:
        loader, position, start = self._loader, self._position, self._saved.epoch_order
        sampler = getattr(loader.row_batcher, "sampler", None)
        if start and start.group_size and loader.length_grouper is not None:
            self._patches.set(sampler, "batch_size", start.group_size)
        if position.rows:
            self._patches.set(
                loader.row_batcher, "sampler", _ResumedIterable(sampler, partial(_skipping, upto=position.rows))
            )
        if self._rereads:
            self.reread = position.batches  # only that takes each worker's generators to where they were
            return
        indices = getattr(loader.base, loader.index_attribute)
        self.reread = self._first_batches
        upto, kept = position.batches * loader.stride, self.reread * loader.stride
        rest = partial(_skipping, upto=upto, kept=kept, then=self._before_first_read)
        self._patches.set(loader.base, loader.index_attribute, _ResumedIterable(indices, rest))

    def _before_first_read(self) -> None:
        """No sooner, since set_epoch() may seed the data's generators, and the sampler may draw from one."""
        self._ahead.restore()
        self._loader.data_generators.load(self._saved.ahead_generators or self._saved.data_generators)

    def _prepare_stream(self) -> None:
        loader, position, state = self._loader, self._position, self._saved.stream_state
        stream, has_state = loader.holder.dataset, loader.reads and state is not None
        # Only the rank that dispatches knows whether it has a state, so the others must do the same either way.
        if not (loader.stream_keeps_state and (has_state or loader.dispatches_to_others)):
            self.reread = position.batches
            if position.rows:
                self._read_stream_once(partial(_skipping, upto=position.rows))
            return
        self.reread = 0 if position.rows else self._first_batches
        kept = self.reread * loader.items_per_batch
        if not has_state:
            upto = position.rows + position.batches * loader.items_per_batch
            self._read_stream_once(partial(_skipping, upto=upto, kept=kept))
            return
        self._read_stream_once(partial(_going_to_state, state=state, kept=kept))
        self._patches.on_undo(lambda: forget_starting_state(stream))

    def _read_stream_once(self, first: Callable[[Any], Iterator[Any]]) -> None:
        holder = self._loader.holder
        self._patches.set(holder, "dataset", _ResumedStream(holder.dataset, first))
