"""One iteration of a script over a prepared loader: how far it has come, and what decided its order."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

from accelerate.data_loader import SkipBatchSampler

from observatory.compat.accelerate import has_workers_running, prepared_loaders
from observatory.data.continuation import Progress
from observatory.data.dataloader_state import DataloaderState, EpochOrder
from observatory.engine.epoch_tracker import Position
from observatory.integrations.accelerate.dataloader import DataloaderInfo, length
from observatory.integrations.accelerate.read_ahead import ReadAhead
from observatory.integrations.accelerate.resume import source
from observatory.integrations.accelerate.resume.counters import counters_in, integer_attributes
from observatory.integrations.accelerate.resume.saved import SavedLoop
from observatory.snapshots.random_state import capture_random


class LoaderEpoch:
    """It is made at the first fetch. Batches are counted from the top of the epoch, with those that were skipped."""

    def __init__(self, iterated: Any, accelerator: Any, frames: Sequence[FrameType]) -> None:
        prepared = prepared_loaders(accelerator)
        whole, self.skipped = _before_skipping(iterated, prepared)  # None without `skip_first_batches`
        self.iterated, self.loader = iterated, DataloaderInfo(whole)
        self.batches = None if self.loader.is_stream else length(whole)
        accumulation, world = accelerator.gradient_accumulation_steps, accelerator.num_processes
        self.shape = self.loader.batch_config(accumulation, world, accelerator.split_batches)
        self._syncs_at_end = accelerator.gradient_state.sync_with_dataloader
        self.place = next((index for index, each in enumerate(prepared) if each is whole), None)
        self.site = f"{self.place} {source.site_of(frames)}"
        self.lines, self.counters = [source.Line.of(frame) for frame in frames], counters_in(frames)
        makers = self.loader.order_makers
        ours_to_set = {f"{name}.epoch" for name, maker in makers.items() if hasattr(maker, "set_epoch")}
        self.data_numbers = {key: n for key, n in integer_attributes(makers).items() if key not in ours_to_set}
        self.number = 0  # among the epochs that were trained
        self.at_end = self.is_closed = self.is_irregular = False
        self.is_unsettled = False  # whether a checkpoint has been saved since its latest fetch
        self.first_trained: int | None = None
        self.begin_at(self.skipped or 0, iterated)

    def begin_at(self, start: int, iterated: Any) -> None:
        """The random state and the sampler are as they were at the top of the epoch."""
        self.iteration: int = iterated.iteration
        self.had_workers = has_workers_running(DataloaderInfo(iterated).base)
        self.order, self.sampler_state = EpochOrder(capture_random(), 0), self.loader.sampler_generators.states()
        self.start = self.fetched = self.trained = self.applied = start
        self.iterated, accumulation = iterated, self.shape.accumulation
        self._window = accumulation if self._syncs_at_end and not start % accumulation else 1
        epoch = weakref.proxy(self)  # a cycle would keep the loader until gc comes
        self.read_ahead = ReadAhead(DataloaderInfo(iterated), self._window, lambda: epoch.trained)

    def note_batch(self) -> None:
        self.is_irregular |= self.first_trained is not None and self.fetched > self.trained
        self.fetched += 1
        self.at_end = self.iterated.end_of_dataloader

    def note_backward(self) -> None:
        if self.first_trained is None:
            self.first_trained = self.applied = self.fetched - 1
        self.trained = self.fetched

    @property
    def is_over(self) -> bool:
        return self.at_end and (self.is_closed or self.trained == self.fetched)

    @property
    def was_left(self) -> bool:
        return self.is_closed and not self.at_end

    def state(self, step: int, is_over: bool) -> SavedLoop:
        loader, in_step = self.loader, self.fetched > self.trained and not self.is_closed
        position = Position(self.number + 1) if is_over else Position(self.number, self.trained)
        progress = Progress(step, step, 0, self.shape, position, self.batches)
        state = DataloaderState(progress, data=loader.describe_data(), data_generators=loader.data_generators.states())
        if is_over:
            state = replace(state, sampler_state=loader.sampler_generators.states())
            has_workers = has_workers_running(loader.base)
            return SavedLoop(state, self.site, self.iteration + self.at_end, has_workers)
        state = replace(state, epoch_order=self.order, sampler_state=self.sampler_state)
        if not (self.trained - self.start) % self._window:
            random, stream, generators = self.read_ahead.mark
            state = replace(state, ahead_random=random, stream_state=stream, ahead_generators=generators)
        saved = SavedLoop(state, self.site, self.iteration, self.had_workers, was_left=self.was_left, in_step=in_step)
        return replace(saved, random=self.order.random) if position.is_start else saved


def _before_skipping(loader: Any, prepared: Sequence[Any]) -> tuple[Any, int | None]:
    """The prepared loader that `skip_first_batches` has made this one from, and how many batches it skips."""
    if any(loader is each for each in prepared):
        return loader, None
    indices = next((each for each in (loader.batch_sampler, loader.sampler) if type(each) is SkipBatchSampler), None)
    for whole in prepared:
        if type(whole) is not type(loader) or whole.dataset is not loader.dataset:
            continue
        if indices is None and DataloaderInfo(whole).is_stream:
            return whole, loader.skip_batches
        if indices is not None and any(indices.batch_sampler is each for each in (whole.batch_sampler, whole.sampler)):
            return whole, indices.skip_batches
    return loader, None
