"""Our file in a checkpoint: where in the data the run stood. docs/reference/checkpoint.md describes format 1."""

import base64
import io
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from observatory.core.batch_config import BatchConfig
from observatory.core.errors import CheckpointError
from observatory.core.signals import reraise_if_signalled
from observatory.data.continuation import Progress
from observatory.engine.epoch_tracker import Position
from observatory.snapshots.random_state import RandomState

FORMAT = 1
_STEM = "observatory_state"
_OPTIONAL = ("ahead_generators", "sampler_state", "data_generators")


class EpochOrder(NamedTuple):
    """What, besides the seed, decides the order of an epoch and its workers' seeds."""

    random: RandomState
    group_size: int  # the `batch_size` of a sampler that groups by length, else 0


class EpochBegin(NamedTuple):
    """What on_epoch_begin was called with. A callback may draw the epoch's data from it."""

    random: RandomState
    generators: dict[str, Any] | None


@dataclass(frozen=True)
class DataloaderState:
    progress: Progress
    epoch_closed: bool = False  # whether on_epoch_end had come, for a position at the start of an epoch
    epoch_order: EpochOrder | None = None
    ahead_random: RandomState | None = None  # when the loader began to read the next batch, one step early
    stream_state: Any = None  # at that same moment
    ahead_generators: dict[str, Any] | None = None  # the dataset's and the collator's, likewise
    sampler_state: dict[str, Any] | None = None  # of its own generators, at the start of the position's epoch
    data_generators: dict[str, Any] | None = None  # at the checkpoint, after an evaluation may have drawn from them
    epoch_begin: EpochBegin | None = None  # of the position's epoch, if that has begun
    data: str | None = None  # as the loader describes it
    ours: bool = True


def write(saved: DataloaderState, checkpoint: Path, rank: int, logged_epoch: float | None, **more: Any) -> None:
    """`more` are the keys that only this kind of loop has."""
    start, begin = saved.epoch_order, saved.epoch_begin
    content = {
        "format": FORMAT,
        "progress": asdict(saved.progress),
        "logged_epoch": logged_epoch,
        "data": saved.data,
        "epoch_closed": saved.epoch_closed,
        "pass_start": start and {"random": start.random.to_json(), "window_rows": start.group_size},
        "epoch_begin": begin and {"random": begin.random.to_json(), "generators": packed(begin.generators)},
        "ahead_random": saved.ahead_random and saved.ahead_random.to_json(),
        "stream_state": packed(saved.stream_state),
        "ahead_generators": packed(saved.ahead_generators or None),
        "data_generators": packed(saved.data_generators or None),
        "sampler_state": packed(saved.sampler_state or None),
    }
    checkpoint.mkdir(parents=True, exist_ok=True)
    file_of(checkpoint, rank).write_text(json.dumps(content | more), encoding="utf-8")


def read(checkpoint: Path, rank: int, resized: bool, state: Any) -> DataloaderState | None:
    """None if there is no file of ours, or if a run without us has since written over the checkpoint.

    `state` has the checkpoint's `global_step` and `epoch`. `resized` is whether it had another number of ranks.
    """
    own, own_epoch = (None, None) if resized else _load(file_of(checkpoint, rank), state.global_step)
    if own and own_epoch == state.epoch:
        return own
    # The lowest rank on this disk wrote Trainer's state. One with a shorter shard of a stream is in a later epoch.
    lowest = lowest_file(checkpoint)
    first, first_epoch = _load(lowest, state.global_step) if lowest else (None, None)
    if first is None or first_epoch != state.epoch:
        return None
    return own or replace(for_another_rank(first), stream_state=first.stream_state if resized else None)


def for_another_rank(saved: DataloaderState) -> DataloaderState:
    """The position and the order, without what only its own rank has drawn."""
    return replace(saved, ahead_random=None, stream_state=None, ahead_generators=None, data_generators=None)


def _load(file: Path, step: int) -> tuple[DataloaderState | None, float | None]:
    """With the epoch that its rank had logged."""
    saved, content = load(file)
    return saved if saved and saved.progress.step == step else None, content.get("logged_epoch")


def load(file: Path) -> tuple[DataloaderState | None, dict[str, Any]]:
    """With all its keys. None if the file is missing or torn."""
    try:
        content = json.loads(file.read_bytes())
        newer = content["format"] > FORMAT
        saved = None if newer else _parsed(content)
    except (OSError, ValueError, KeyError, TypeError):
        return None, {}
    if saved is None:
        raise CheckpointError(
            f"{file} has format {content['format']}, and this release reads up to {FORMAT}. Upgrade "
            "trainer-observatory, or move the file away to resume by the checkpoint's other files alone."
        )
    return saved, content


def file_of(checkpoint: Path, rank: int) -> Path:
    return checkpoint / (f"{_STEM}.json" if rank == 0 else f"{_STEM}_{rank}.json")


def lowest_file(checkpoint: Path) -> Path | None:
    files = [*checkpoint.glob(f"{_STEM}.json"), *checkpoint.glob(f"{_STEM}_[0-9]*.json")]
    return min(files, key=lambda file: (len(file.name), file.name), default=None)


def _parsed(content: dict[str, Any]) -> DataloaderState:
    saved, start, begin = content["progress"], content["pass_start"], content.get("epoch_begin")
    progress = Progress(**saved | {"shape": BatchConfig(**saved["shape"]), "position": Position(**saved["position"])})
    return DataloaderState(
        progress,
        content["epoch_closed"],
        start and EpochOrder(RandomState.from_json(start["random"]), start["window_rows"]),
        content["ahead_random"] and RandomState.from_json(content["ahead_random"]),
        content["stream_state"] and unpacked(content["stream_state"]),
        epoch_begin=begin and EpochBegin(RandomState.from_json(begin["random"]), unpacked(begin["generators"])),
        data=content.get("data"),
        **{key: unpacked(content[key]) for key in _OPTIONAL if content.get(key)},
    )


def packed(state: Any) -> str | None:
    """None for a state that could be loaded only by running a pickle's code. The stream is then read again."""
    if state is None:
        return None
    try:
        torch.save(state, buffer := io.BytesIO())
        text = base64.b64encode(buffer.getvalue()).decode()
    except Exception as error:
        reraise_if_signalled(error)
        return None
    return None if unpacked(text) is None else text


def unpacked(text: str) -> Any:
    try:
        return torch.load(io.BytesIO(base64.b64decode(text)), weights_only=True)
    except Exception as error:
        reraise_if_signalled(error)
        return None
