"""Takes the loader of a resumed loop to the checkpoint's place."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from observatory.compat.accelerate import has_workers_running, prepared_loaders, stop_workers
from observatory.core.patching import Patches
from observatory.core.signals import reraise_if_signalled
from observatory.integrations.accelerate.dataloader import DataloaderInfo
from observatory.integrations.accelerate.fast_forward import FastForward, workers_draws
from observatory.integrations.accelerate.resume.epoch import LoaderEpoch
from observatory.integrations.accelerate.resume.history import are_equal
from observatory.integrations.accelerate.resume.saved import SavedLoop
from observatory.snapshots.random_state import RandomState, capture_random

Iterate = Callable[[Any], Iterator[Any]]


class Mover:
    """It is made as `load_state` returns."""

    def __init__(self, saved: SavedLoop, accelerator: Any, device: torch.device, exact: bool) -> None:
        self._saved, self._device, self._exact = saved, device, exact
        self._loaded = capture_random(device)
        self._untouched: dict[int, tuple[int, dict[str, Any], dict[str, Any]]] = {}
        self.new_draws: str | None = None  # why those of the workers are
        self.was_reseeded = False
        for loader in prepared_loaders(accelerator):
            self.note_untouched(DataloaderInfo(loader))

    def note_untouched(self, loader: DataloaderInfo) -> None:
        """What the script changes after this, as by `set_epoch`, is its own way to order the next epoch."""
        iteration = getattr(loader.outer, "iteration", 0)
        self._untouched[id(loader.outer)] = (
            iteration,
            loader.sampler_generators.states(),
            loader.data_generators.states(),
        )

    def move(self, epoch: LoaderEpoch, iterate: Iterate, patches: Patches) -> Iterator[Any]:
        """The batches from the saved place on. `patches` last for the first fetch."""
        saved, loader, position = self._saved, epoch.loader, self._saved.position
        rereads, self.new_draws = workers_draws(loader, saved.loader, position, self._exact)
        random = self._random_to_go_on_with()
        if position.is_start:
            self._restore_untouched(epoch)
        else:
            stop_workers(loader.base)  # they would keep the sampler that they began with
            loader.outer.iteration = saved.iteration
            loader.sampler_generators.load(saved.loader.sampler_state)
        if saved.had_workers and not has_workers_running(loader.base):  # starting them draws a seed
            patches.set(loader.base, "generator", torch.Generator().manual_seed(saved.step))
        random.restore()
        epoch.begin_at(position.batches, loader.outer)
        epoch.had_workers = saved.had_workers
        if position.is_start:
            return iterate(loader.outer)
        epoch.order = saved.loader.epoch_order or epoch.order
        forward = epoch.read_ahead.forward = FastForward(loader, saved.loader, position, rereads)
        patches.on_undo(forward.cancel)
        return forward.batches(iterate)

    def _random_to_go_on_with(self) -> RandomState:
        saved, now = self._saved, capture_random(self._device)
        states = self._loaded, saved.random, saved.loader.epoch_order and saved.loader.epoch_order.random
        self.was_reseeded = _seed_of(now) not in [_seed_of(state) for state in states if state]
        if self.was_reseeded or not saved.is_own:
            return now
        return saved.random or (now if saved.position.is_start else self._loaded)

    def _restore_untouched(self, epoch: LoaderEpoch) -> None:
        saved, loader = self._saved, epoch.loader
        iteration, sampler, data = self._untouched.get(id(loader.outer), (0, None, None))
        loader.outer.iteration = saved.iteration if epoch.iteration == iteration else epoch.iteration
        if are_equal(loader.sampler_generators.states(), sampler):
            loader.sampler_generators.load(saved.loader.sampler_state)
        if are_equal(loader.data_generators.states(), data):
            loader.data_generators.load(saved.loader.data_generators)


class Repeater:
    """Hands out the first batch again for each that the script passes over with `continue`, so that it loses none."""

    def __init__(self, most: int, device: torch.device) -> None:
        self._most, self._device = most, device
        self.passed_over = 0
        self.is_done = False  # once the script has trained on that batch

    def batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        with contextlib.closing(batches):  # type: ignore[type-var]
            for first in batches:
                random = capture_random(self._device)
                while self.passed_over < self._most and not self.is_done:
                    yield _copied(first)
                    if not self.is_done:
                        self.passed_over += 1
                        random.restore()
                if not self.is_done:
                    yield first
                del first
                break
            yield from batches


def _copied(batch: Any) -> Any:
    """A script may change a batch before it decides to skip it."""
    try:
        return copy.deepcopy(batch)
    except Exception as error:
        reraise_if_signalled(error)
        return batch


def _seed_of(state: RandomState) -> int:
    return torch.Generator().set_state(state.host).initial_seed()
