"""Who splits a loader's rows between the ranks, and what tells that its data has been split before."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, Subset

from observatory.compat import dataloader as compat
from observatory.data.checks.fingerprints import fingerprints
from observatory.probes.batches import tensors_in

_FIRST_ROWS = 3
_RANKS, _WORLDS = ("rank", "global_rank", "process_index"), ("world_size", "num_replicas", "num_processes")


def _samplers(loader: Any) -> Iterator[Any]:
    """From the outermost inwards."""
    sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None) if sampler is None else sampler
    for _ in range(8):
        yield sampler
        own = getattr(sampler, "__dict__", {})
        if (sampler := own.get("batch_sampler", own.get("sampler"))) is None:
            return


def _splitting_samplers(loader: Any) -> list[Any]:
    return [each for each in _samplers(loader) if any(getattr(each, name, None) not in (None, 1) for name in _WORLDS)]


def splitter(loader: Any) -> str | None:
    """The last to split the rows."""
    samplers = _splitting_samplers(loader)
    if compat.is_prepared(loader):
        return "accelerate" if samplers or compat.dispatches(loader) or _is_stream(loader) else None
    return type(samplers[0]).__name__ if samplers else None


def _is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def earlier_share(loader: Any, rank: int, world: int) -> tuple[str, list[object]] | None:
    """What may have split the rows before that, and marks that all differ between the ranks if it has.

    No code of the user's dataset is run.
    """
    samplers = _splitting_samplers(loader)[0 if compat.dispatches(loader) else 1 :]
    if samplers and compat.is_prepared(loader):
        return f"its {type(samplers[0]).__name__}", [_first_of(samplers[0], _RANKS)]
    data = loader.dataset
    while type(data).__name__ == "IterableDatasetShard":
        data = data.dataset
    if (node := compat.node_of(data)) is not None:
        return "split_dataset_by_node", [node]
    if isinstance(data, IterableDataset):
        names = getattr(getattr(type(data).__iter__, "__code__", None), "co_names", ())
        knows_both = _first_of(data, _WORLDS) == world and _first_of(data, _RANKS) == rank
        is_split = knows_both or {"get_rank", "get_world_size"} <= set(names)
        return (f"{type(data).__name__}, which knows its rank and the world size", [rank]) if is_split else None
    marks = _marks(data)
    return ("the script, which gives each rank another dataset", marks) if marks else None


def _first_of(owner: object, names: tuple[str, ...]) -> int | None:
    own = getattr(owner, "__dict__", {})
    return next((own[name] for name in names if isinstance(own.get(name), int)), None)


def _marks(data: Any) -> list[object]:
    if type(data) is Subset:
        return [[int(index) for index in data.indices[:_FIRST_ROWS]]]
    if type(data) is list:
        return [[fingerprints(_as_batch(row)) for row in data[:_FIRST_ROWS]]]
    return list(compat.arrow_marks(data, _FIRST_ROWS))


def _as_batch(row: Any) -> Any:
    ids = row.get("input_ids") if isinstance(row, Mapping) else None
    if isinstance(ids, list) and all(type(each) is int for each in ids):
        return torch.tensor([ids])
    return [tensor[None] for tensor in tensors_in(row)]
