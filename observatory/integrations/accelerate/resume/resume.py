"""A resume, from `load_state` to the first update. Until then the script may read its loaders for anything."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from observatory.core.findings import Finding
from observatory.core.patching import Patches
from observatory.core.settings import Settings
from observatory.distributed import ranks
from observatory.integrations.accelerate.resume import outcome, source
from observatory.integrations.accelerate.resume.epoch import LoaderEpoch
from observatory.integrations.accelerate.resume.moving import Iterate, Mover, Repeater
from observatory.integrations.accelerate.resume.obstacles import Obstacle, find_obstacle
from observatory.integrations.accelerate.resume.saved import SavedLoop
from observatory.snapshots.random_state import capture_random

_LONGEST_WAIT = 60.0
_OWN_STATE, _NO_STATE, _STAYS = "moves", "moves without a random state", "stays"


class Resume:
    def __init__(
        self, saved: SavedLoop | None, accelerator: Any, device: torch.device, settings: Settings, key: str
    ) -> None:
        """`key` names it among the ranks."""
        self.saved, self._device, self._settings, self._key = saved, device, settings, key
        self._rank, self._world = accelerator.process_index, accelerator.num_processes
        self._loaded = capture_random()
        self._mover = saved and Mover(saved, accelerator, device, settings.exact)
        self._attempts: dict[LoaderEpoch, tuple[outcome.Attempt, Repeater]] = {}
        self._votes = Counter[str]()

    def batches(
        self, epoch: LoaderEpoch, frames: Sequence[FrameType], iterate: Iterate, patches: Patches
    ) -> tuple[Iterator[Any], Repeater] | None:
        """Those from the saved place on. None if the loader is left where the script has it."""
        saved, attempt = self.saved, outcome.Attempt()
        attempt.obstacle = find_obstacle(saved, epoch, frames, self._settings) if saved else None
        if self._world > 1:
            self._agree_with_ranks(epoch, attempt)
        repeater = Repeater(saved.position.batches if saved and epoch.skipped is None else 0, self._device)
        self._attempts[epoch] = attempt, repeater
        if not (saved and self._mover) or attempt.obstacle:
            return None
        attempt.index_restarts = bool(epoch.skipped and source.relies_on_position(frames))
        return self._mover.move(epoch, iterate, patches), repeater

    def note_end(self, epoch: LoaderEpoch) -> None:
        """A script that passes over whole epochs gets to the checkpoint's in a later iteration."""
        if self._mover:
            self._mover.note_untouched(epoch.loader)

    def stop_repeating(self) -> None:
        for _, repeater in self._attempts.values():
            repeater.is_done = True

    def has_moved(self, epoch: LoaderEpoch) -> bool:
        return bool(self.saved) and epoch in self._attempts and not self._attempts[epoch][0].obstacle

    def finding(self, epoch: LoaderEpoch, step: int) -> Finding | None:
        """None if the script had begun that epoch before it loaded."""
        if epoch not in self._attempts:
            return None
        attempt, repeater = self._attempts[epoch]
        if not (self.saved and self._mover):
            return outcome.without_file(step, epoch, self._loaded)
        if attempt.obstacle:
            return outcome.left_alone(self.saved, epoch, attempt.obstacle)
        return outcome.moved(self.saved, epoch, attempt, self._mover, epoch.skipped or repeater.passed_over)

    def _agree_with_ranks(self, epoch: LoaderEpoch, attempt: outcome.Attempt) -> None:
        """One that moved alone would end its epoch before the others. Only a rank that would move waits for them."""
        self._votes[epoch.site] += 1
        key = f"{self._key}/{epoch.site}/{self._votes[epoch.site]}"
        own = _STAYS if attempt.obstacle or not self.saved else _OWN_STATE if self.saved.is_own else _NO_STATE
        ranks.agree(f"{key}/{self._rank}", own)
        if own == _STAYS:
            return
        deadline = time.monotonic() + _LONGEST_WAIT
        for rank in range(self._world):
            while not ranks.look_up(f"{key}/{rank}") and time.monotonic() < deadline:
                time.sleep(0.01)
            vote = ranks.agree(f"{key}/{rank}", _STAYS)  # a rank that comes too late finds this
            if vote == _STAYS:
                advice = "Run Observatory on every rank, and copy the whole checkpoint to each node."
                attempt.obstacle = Obstacle.of(f"rank {rank} cannot go to the checkpoint's place", advice)
                return
            attempt.ranks_without_state += [rank] * (vote == _NO_STATE)
