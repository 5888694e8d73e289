"""The private names of a DataLoader's iterator, and of the loaders and datasets of libraries that may be absent."""

from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

Iterator = _BaseDataLoaderIter  # its __init__ runs before the first index is drawn, with workers too
NEXT_INDICES = "_next_index"  # draws those of one batch. With workers that is some batches ahead.
NEXT_BATCH = "_next_data"
FROM_WORKER = "_process_data"  # (batch, worker)
RESET = "_reset"  # begins an epoch, where there are workers


def persistent_iterator(loader: Any) -> Iterator | None:
    found = getattr(loader, "_iterator", None)
    return found if isinstance(found, Iterator) else None


def is_prepared(loader: object) -> bool:
    """Whether accelerate splits its batches between the ranks. It then also reads one batch ahead."""
    return hasattr(loader, "base_dataloader")


def dispatches(loader: Any) -> bool:
    """Whether the first rank reads the batches of the others too."""
    return is_prepared(loader) and hasattr(loader, "slice_fn") and bool(loader.state.num_processes > 1)


def _is_of_datasets(data: object) -> bool:
    return type(data).__module__.startswith("datasets.")


def node_of(stream: object) -> int | None:
    """The rank that `split_dataset_by_node` has split a stream for."""
    return getattr(getattr(stream, "_distributed", None), "rank", None) if _is_of_datasets(stream) else None


def arrow_marks(data: Any, rows: int) -> tuple[object, ...]:
    """The hash of the calls that made a `datasets.Dataset`, which may be random, and its first rows as stored."""
    if not (_is_of_datasets(data) and hasattr(data, "_indices")):
        return ()
    indices = data._indices
    places = range(min(rows, len(data))) if indices is None else indices.slice(0, rows).column(0).to_pylist()
    return data._fingerprint, [data.data.fast_slice(place, 1).to_pylist() for place in places]
