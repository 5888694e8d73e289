"""What kind of data loader a run has, and what that allows."""

import contextlib
import functools
from typing import Any

from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderDispatcher,
    DataLoaderShard,
    IterableDatasetShard,
    SeedableRandomSampler,
)
from accelerate.utils import compare_versions
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler
from transformers.trainer_pt_utils import LengthGroupedSampler

from observatory.core.text import counted
from observatory.integrations.transformers import adapter
from observatory.snapshots.own_generators import OwnGenerators


class Loader:
    def __init__(self, loader: Any) -> None:
        self.outer = loader
        self.base = getattr(loader, "base_dataloader", loader)
        self.dispatches = issubclass(type(loader), DataLoaderDispatcher)
        self.prepared = self.dispatches or issubclass(type(loader), DataLoaderShard)
        self.is_known = type(self.base) is DataLoader
        self.workers: int = getattr(self.base, "num_workers", 0)
        dataset = getattr(self.base, "dataset", None)
        self.is_stream = isinstance(dataset, IterableDataset)
        # The object whose `dataset` is the user's own.
        self.holder: Any = dataset if isinstance(dataset, IterableDatasetShard) else self.base
        self.reads = not self.dispatches or loader.state.process_index == 0
        self.dispatches_to_others: bool = self.dispatches and loader.state.num_processes > 1
        # How many batches of the torch loader make one of ours. accelerate reads that many ahead.
        joins = self.dispatches and not (loader.split_batches or getattr(loader, "submesh_tp", None))
        self.stride: int = loader.state.num_processes if joins else 1

    @property
    def items_per_batch(self) -> int:
        """Those that this process takes from a stream for one batch of ours."""
        if self.holder is self.base:
            return (self.base.batch_size or 1) * self.stride
        return int(self.holder.batch_size * (1 if self.holder.split_batches else self.holder.num_processes))

    @property
    def fills_from_first_batch(self) -> bool:
        if self.dispatches:
            return self.dispatches_to_others and not self.outer._drop_last
        return self.holder is not self.base and not self.holder.drop_last

    @property
    def uneven_lengths(self) -> tuple[int, int] | None:
        """The fewest and the most batches of a rank, where even_batches=False makes them differ."""
        shard = getattr(self.base, "batch_sampler", None)
        if not isinstance(shard, BatchSamplerShard) or shard.even_batches or shard.split_batches or shard.drop_last:
            return None
        fewest, more = divmod(adapter.length(shard.batch_sampler) or 0, shard.num_processes)
        return (fewest, fewest + 1) if more else None

    def reads_own_shards(self, world: int) -> bool:
        """Of a stream. Its passes may then end at other steps than another rank's."""
        return self.is_stream and world > 1 and not self.dispatches and self.holder is self.base

    @property
    def index_attribute(self) -> str:
        return "sampler" if self.base.batch_sampler is None else "batch_sampler"

    @property
    def row_batcher(self) -> Any:
        """The plain BatchSampler that cuts the order of rows into batches, if there is one."""
        sampler = self._batcher
        return sampler if getattr(type(sampler), "__iter__", None) is BatchSampler.__iter__ else None

    @property
    def _batcher(self) -> Any:
        sampler = getattr(self.base, self.index_attribute)
        while hasattr(sampler, "batch_sampler"):
            sampler = sampler.batch_sampler
        return sampler

    def shares_one_order(self, world: int) -> bool:
        """Whether one sampler orders the rows of all ranks."""
        return not self.is_stream and self.row_batcher is not None and (self.prepared or world == 1)

    def rows_in_pass(self, world: int) -> int | None:
        """A sampler may repeat rows, or leave some out."""
        if self.is_known and self.shares_one_order(world):
            return adapter.length(self.row_batcher.sampler)
        dataset = getattr(self.outer, "dataset", None)
        while dataset is not None and type(dataset).__name__ == "IterableDatasetShard":  # transformers has one too
            dataset = dataset.dataset
        return adapter.length(dataset)

    def describe_data(self) -> str | None:
        """What can be told without reading it. A place in other data, or a stream's state, means something else."""
        if not self.is_known:
            return None
        if not self.is_stream:
            return f"{adapter.length(self.base.dataset)} rows"
        stream = self.holder.dataset
        source = getattr(stream, "_ex_iterable", None)
        return type(stream).__name__ if source is None else _describe_stages(source)

    @property
    def sampler_generators(self) -> OwnGenerators:
        """Those of a sampler whose order depends on the passes before."""
        if not self.is_known or self.is_stream:
            return OwnGenerators()
        samplers = {"batch_sampler": self._batcher, "sampler": getattr(self._batcher, "sampler", None)}
        return OwnGenerators.of_each({name: each for name, each in samplers.items() if not hasattr(each, "set_epoch")})

    @property
    def length_grouper(self) -> Any:
        """It sorts within stretches of rows that depend on its `batch_size`."""
        sampler = getattr(self.row_batcher, "sampler", None) if self.is_known else None
        return sampler if isinstance(sampler, LengthGroupedSampler) else None

    @functools.cached_property
    def data_generators(self) -> OwnGenerators:
        """Workers advance copies of them, and a stream that is read again would too."""
        in_reach = self.is_known and not (self.workers or self.is_stream)
        return OwnGenerators.of_data(self.base.dataset, self.base.collate_fn) if in_reach else OwnGenerators()

    @property
    def follows_trainers_seed(self) -> bool:
        return not self.is_stream and isinstance(getattr(self.row_batcher, "sampler", None), SeedableRandomSampler)

    @property
    def order_is_seeded(self) -> bool:
        """Whether the seed and the epoch decide it. A custom batch sampler without a generator is trusted."""
        if self.sampler_generators:
            return False
        batcher = None if self.is_stream else self.row_batcher
        if batcher is None or isinstance(batcher.sampler, SeedableRandomSampler | SequentialSampler):
            return True
        return hasattr(batcher.sampler, "set_epoch")

    @property
    def stream_keeps_state(self) -> bool:
        """Workers advance copies of the stream."""
        stream = self.holder.dataset if self.is_stream and self.prepared and not self.workers else None
        stateful = all(callable(getattr(stream, name, None)) for name in ("state_dict", "load_state_dict"))
        return stateful and not _state_loses_rows(getattr(stream, "_ex_iterable", None))


def _inner_stages(source: Any) -> list[Any]:
    """Of a stream of `datasets`."""
    inner = (getattr(source, "ex_iterable", None), *getattr(source, "ex_iterables", ()))
    return [stage for stage in inner if stage is not None]


def _state_loses_rows(source: Any) -> bool:
    """`datasets` leaves out those in a shuffle buffer. In its older releases the state also runs ahead."""
    stage = type(source).__name__
    right_since = "5.0.1" if stage.startswith(("Mapped", "Filtered")) else "3.6.0"
    if source is not None and compare_versions("datasets", "<", right_since):
        return True
    return "BufferShuffled" in stage or any(map(_state_loses_rows, _inner_stages(source)))


def _describe_stages(source: Any) -> str:
    inner = ", ".join(map(_describe_stages, _inner_stages(source)))
    with contextlib.suppress(AttributeError, NotImplementedError):
        inner = inner or counted(source.num_shards, "shard")
    size = getattr(source, "batch_size", None) if getattr(source, "batched", True) else None  # its state counts those
    return f"{type(source).__name__.removesuffix('ExamplesIterable')}({inner})" + (f" by {size}" if size else "")
