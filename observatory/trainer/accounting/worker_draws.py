"""Whether a loader's workers draw random numbers, as augmentation and masking do."""

from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, Dataset

from observatory.remedies.own_generators import OwnGenerators
from observatory.remedies.random_state import capture_random


def workers_draw_random(loader: DataLoader[Any]) -> bool:
    """Asked in a worker of its own: touching the dataset here could open files that workers must not share."""
    probe = DataLoader(
        _Probe(loader.dataset, loader.collate_fn, loader.batch_sampler is not None),
        batch_size=None,
        num_workers=1,
        multiprocessing_context=loader.multiprocessing_context,
        worker_init_fn=loader.worker_init_fn,
        generator=torch.Generator(),
    )
    return bool(next(iter(probe)))


class _Probe(Dataset[bool]):
    """Reads the first rows. The sampler is not asked for any, since it could take that for a pass."""

    def __init__(self, dataset: Any, collate: Any, batched: bool) -> None:
        self._dataset, self._collate, self._batched = dataset, collate, batched

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> bool:
        dataset, own = self._dataset, OwnGenerators.of_data(self._dataset, self._collate)
        before = _states(own)
        try:
            self._collate([dataset[i] for i in range(min(len(dataset), 4))] if self._batched else dataset[0])
        except Exception:  # its keys are no row numbers. To take it for random is the safe side.
            return True
        return _states(own) != before


def _states(own: OwnGenerators) -> object:
    return capture_random().to_json(), pytree.tree_map_only(torch.Tensor, torch.Tensor.tolist, own.states())
