"""What kind of data loader a run has, and what that allows."""

import functools
from typing import Any

from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderDispatcher,
    DataLoaderShard,
    IterableDatasetShard,
    SeedableRandomSampler,
)
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from observatory.compat import accelerate as compat
from observatory.compat.datasets import describe_stream, state_loses_rows
from observatory.core.authorship import is_library_code
from observatory.core.batch_config import BatchConfig
from observatory.snapshots.own_generators import OwnGenerators


def length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, AttributeError, NotImplementedError):
        return None


class DataloaderInfo:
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
            return self.dispatches_to_others and not compat.drops_last(self.outer)
        return self.holder is not self.base and not self.holder.drop_last

    @property
    def uneven_lengths(self) -> tuple[int, int] | None:
        """The fewest and the most batches of a rank, where even_batches=False makes them differ."""
        shard = getattr(self.base, "batch_sampler", None)
        if not isinstance(shard, BatchSamplerShard) or shard.even_batches or shard.split_batches or shard.drop_last:
            return None
        fewest, more = divmod(length(shard.batch_sampler) or 0, shard.num_processes)
        return (fewest, fewest + 1) if more else None

    def reads_own_shards(self, world: int) -> bool:
        """Of a stream. Its epochs may then end at other steps than another rank's."""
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

    @property
    def order_makers(self) -> dict[str, Any]:
        """The objects that decide which rows come when."""
        sampler = getattr(self._batcher, "sampler", None)
        return {"batch_sampler": self._batcher, "sampler": sampler, "dataset": getattr(self.holder, "dataset", None)}

    @property
    def has_own_sampler(self) -> bool:
        """One of the user's may keep anything from one epoch to the next."""
        samplers: Any = () if self.is_stream else (self._batcher, getattr(self._batcher, "sampler", None))
        return not all(is_library_code(type(each).__iter__) for each in samplers if hasattr(each, "__iter__"))

    def batch_config(self, accumulation: int, world: int, split_batches: bool) -> BatchConfig:
        rows = getattr(self._batcher, "batch_size", None) or getattr(self.base, "batch_size", None) or 1
        is_whole = split_batches and (self.dispatches or not self.is_stream)  # else it is this rank's share
        return BatchConfig(max(rows // world, 1) if is_whole else rows, accumulation, world)

    def shares_one_order(self, world: int) -> bool:
        """Whether one sampler orders the rows of all ranks."""
        return not self.is_stream and self.row_batcher is not None and (self.prepared or world == 1)

    def rows_in_epoch(self, world: int) -> int | None:
        """A sampler may repeat rows, or leave some out."""
        if self.is_known and self.shares_one_order(world):
            return length(self.row_batcher.sampler)
        dataset = getattr(self.outer, "dataset", None)
        while dataset is not None and type(dataset).__name__ == "IterableDatasetShard":  # transformers has one too
            dataset = dataset.dataset
        return length(dataset)

    def describe_data(self) -> str | None:
        """What can be told without reading it. A place in other data, or a stream's state, means something else."""
        if not self.is_known:
            return None
        if not self.is_stream:
            return f"{length(self.base.dataset)} rows"
        return describe_stream(self.holder.dataset)

    @property
    def sampler_generators(self) -> OwnGenerators:
        """Those of a sampler whose order depends on the epochs before."""
        if not self.is_known or self.is_stream:
            return OwnGenerators()
        samplers = {"batch_sampler": self._batcher, "sampler": getattr(self._batcher, "sampler", None)}
        return OwnGenerators.of_each({name: each for name, each in samplers.items() if not hasattr(each, "set_epoch")})

    @property
    def length_grouper(self) -> Any:
        """It sorts within stretches of rows that depend on its `batch_size`."""
        sampler = getattr(self.row_batcher, "sampler", None) if self.is_known else None
        return sampler if "LengthGroupedSampler" in (kind.__name__ for kind in type(sampler).__mro__) else None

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
        return stateful and not state_loses_rows(stream)
