"""The private names of a DataLoader's iterator, and how accelerate's loaders are told without importing it."""

from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

Iterator = _BaseDataLoaderIter  # its __init__ runs before the first index is drawn, with workers too
NEXT_INDICES = "_next_index"  # draws those of one batch. With workers that is some batches ahead.
NEXT_BATCH = "_next_data"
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
