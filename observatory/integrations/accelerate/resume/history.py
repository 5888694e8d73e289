"""The epochs that a loop has trained on, and what a checkpoint must hold of them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from observatory.data import dataloader_state
from observatory.integrations.accelerate.resume import saved as saved_loop
from observatory.integrations.accelerate.resume import source
from observatory.integrations.accelerate.resume.counters import counters_in, risen, script_frames
from observatory.integrations.accelerate.resume.epoch import LoaderEpoch
from observatory.integrations.accelerate.resume.saved import SavedLoop
from observatory.snapshots.random_state import RandomState, capture_random

SEVERAL_LOADERS = "trains from several loaders"
_READS_AHEAD = "fetches batches that it does not train on at once"


class History:
    def __init__(self, first: LoaderEpoch, rank: int, device: torch.device) -> None:
        self.latest, self._rank, self._device = first, rank, device
        self._first_counters, self._first_numbers = first.counters, first.data_numbers
        self._has_several = False
        self._leaves_epochs = False  # whether the script ends its epochs with `break`
        self._unsettled: dict[Path, tuple[SavedLoop, RandomState, str | None]] = {}  # saved since the latest fetch

    def is_next(self, epoch: LoaderEpoch) -> bool:
        """Whether this is the training loop's next epoch, before it has trained on a batch."""
        last = self.latest
        return epoch.site == last.site and last.is_closed and last.first_trained is not None

    def add(self, epoch: LoaderEpoch) -> None:
        self._unsettled.clear()
        if epoch is not (last := self.latest):
            self._has_several |= epoch.loader.outer is not last.loader.outer
            self.latest, self._leaves_epochs = epoch, last.was_left
            epoch.number = last.number + (last.first_trained is not None)

    def save(self, checkpoint: Path, step: int) -> None:
        epoch = self.latest
        counters = epoch.counters | counters_in(script_frames())
        name = source.epoch_variable(epoch.lines)
        saved = replace(
            epoch.state(step, epoch.is_over or (epoch.was_left and self._leaves_epochs)),
            counters=risen(self._first_counters, counters),
            epoch_counter=(name, epoch.counters[name]) if name in epoch.counters else None,
            data_numbers=(self._first_numbers, epoch.data_numbers),
            irregular=SEVERAL_LOADERS if self._has_several else _READS_AHEAD if epoch.is_irregular else None,
            unapplied=epoch.trained - epoch.applied,
        )
        saved_loop.write(saved, checkpoint, self._rank)
        if not saved.in_step:
            epoch.is_unsettled = True
            self._unsettled[checkpoint] = saved, capture_random(self._device), saved_loop.digest(checkpoint, self._rank)

    def settle(self, new_epoch: LoaderEpoch | None) -> None:
        """Before the next fetch. A resumed script skips what came since the checkpoint, such as a validation."""
        unsettled, self._unsettled, epoch = self._unsettled, {}, self.latest
        random, epoch.is_unsettled = capture_random(self._device), False
        for checkpoint, (saved, then, digest) in unsettled.items():
            later = saved
            if new_epoch and not saved.position.is_start:  # the script has ended the epoch there
                over = epoch.state(saved.step, is_over=True)
                later = replace(saved, loader=over.loader, had_workers=over.had_workers, was_left=False)
                later = replace(later, iteration=new_epoch.iteration)
            if new_epoch or not are_equal(random, then):
                generators = epoch.loader.data_generators.states()
                later = replace(later, loader=replace(later.loader, data_generators=generators), random=random)
            is_there = dataloader_state.file_of(checkpoint, self._rank).exists()
            if later is not saved and is_there and saved_loop.digest(checkpoint, self._rank) == digest:
                saved_loop.write(later, checkpoint, self._rank)


def are_equal(first: object, second: object) -> bool:
    """Of states of generators."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(are_equal(value, second[key]) for key, value in first.items())
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(are_equal, first, second))
    if isinstance(first, torch.Tensor | np.ndarray):
        return np.array_equal(first, second)  # type: ignore[arg-type]
    return first == second
