"""Our file in the checkpoint of an Accelerate loop. docs/reference/checkpoint.md describes it."""

import hashlib
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.constants import RNG_STATE_NAME

from observatory.data import dataloader_state
from observatory.data.dataloader_state import DataloaderState
from observatory.engine.epoch_tracker import Position
from observatory.integrations.accelerate.resume.counters import Counters
from observatory.snapshots.random_state import RandomState


@dataclass(frozen=True)
class SavedLoop:
    """Where the loader stood, and what will show whether the script goes on from there."""

    loader: DataloaderState
    site: str  # of the loop that trained
    iteration: int  # the loader's own count of epochs, which seeds its sampler
    had_workers: bool  # whether they were running before the position's epoch began
    counters: dict[str, tuple[int, int]] = field(default_factory=dict)
    epoch_counter: tuple[str, int] | None = None
    data_numbers: tuple[Counters, ...] = ()  # the sampler's and the dataset's, as the run and this epoch began
    irregular: str | None = None  # how the loop did not train on its batches one by one
    unapplied: int = 0  # micro-batches whose gradients no update had used
    was_left: bool = False  # whether the script had broken out of the epoch
    in_step: bool = False  # whether it had fetched a batch beyond the position
    random: RandomState | None = None  # at the next fetch, if that is not the checkpoint's own
    is_own: bool = True  # else it is another rank's

    @property
    def step(self) -> int:
        return self.loader.progress.step

    @property
    def position(self) -> Position:
        return self.loader.progress.position


_PLAIN = [each.name for each in fields(SavedLoop) if each.name not in ("loader", "random", "is_own")]


def write(saved: SavedLoop, checkpoint: Path, rank: int) -> None:
    content: dict[str, Any] = {name: getattr(saved, name) for name in _PLAIN}
    content |= {"rank": rank, "digest": digest(checkpoint, rank), "random": saved.random and saved.random.to_json()}
    if saved.random and saved.random.device:
        content["device_random"] = dataloader_state.packed(saved.random.device[1])
    dataloader_state.write(saved.loader, checkpoint, rank, None, accelerate=content)


def read(checkpoint: Path, rank: int, device: torch.device) -> SavedLoop | None:
    """Many scripts save on the main process alone, so a rank without a file takes the lowest rank's position."""
    lowest = dataloader_state.lowest_file(checkpoint)
    if lowest is None or (first := _load(lowest, device)) is None:
        return None
    own = _load(dataloader_state.file_of(checkpoint, rank), device)
    if own and own.step == first.step:
        return own
    return replace(first, loader=dataloader_state.for_another_rank(first.loader), random=None, is_own=False)


def digest(checkpoint: Path, rank: int) -> str | None:
    """Of accelerate's file of random states. It shows whether another checkpoint has since been saved over this one."""
    try:
        return hashlib.sha256((checkpoint / f"{RNG_STATE_NAME}_{rank}.pkl").read_bytes()).hexdigest()[:16]
    except OSError:
        return None


def _load(file: Path, device: torch.device) -> SavedLoop | None:
    loader, keys = dataloader_state.load(file)
    content = keys.get("accelerate")
    if not (loader and content and content["digest"] and content["digest"] == digest(file.parent, content["rank"])):
        return None
    random = content["random"] and RandomState.from_json(content["random"])
    if random and device.type != "cpu" and (packed := content.get("device_random")):
        random = random._replace(device=(device, dataloader_state.unpacked(packed)))
    return SavedLoop(loader, random=random, **{name: content[name] for name in _PLAIN})
