"""What decides the order and the draws of the epoch under way. A checkpoint saves it, and a resume puts it back."""

from typing import Any

from observatory.core.patching import Patches
from observatory.data.dataloader_state import EpochOrder
from observatory.engine.epoch_tracker import EpochTracker
from observatory.integrations.accelerate.dataloader import DataloaderInfo
from observatory.integrations.accelerate.read_ahead import ReadAhead
from observatory.probes.timeline import Timeline
from observatory.snapshots.random_state import capture_random


class DataloaderTracker:
    def follow(self, loader: Any, epochs: EpochTracker, timeline: Timeline, patches: Patches | None) -> None:
        """When training starts. Without `patches` the loader is not hooked."""
        self.loader, self._epochs = DataloaderInfo(loader), epochs
        self.read_ahead = ReadAhead(self.loader, epochs.config.accumulation, lambda: epochs.updates)
        if patches:
            self.read_ahead.hook(patches, lambda: timeline.phase == "data")
        self.epoch_order: EpochOrder | None = None
        self.sampler_state: dict[str, Any] | None = None  # of its own generators, at the start of the epoch

    def note_epoch_order(self) -> None:
        """It is unknown where the loop itself has resumed in the middle of the epoch."""
        is_start, group_size = self._epochs.position.is_start, getattr(self.loader.length_grouper, "batch_size", 0)
        self.epoch_order = EpochOrder(capture_random(), group_size) if is_start else None
        self.sampler_state = self.sampler_now() if is_start else None

    def rewind_sampler(self, state: dict[str, Any] | None) -> None:
        if state:
            self.loader.sampler_generators.load(state)
            self.sampler_state = state

    def sampler_now(self) -> dict[str, Any]:
        return self.loader.sampler_generators.states()
