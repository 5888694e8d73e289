"""Whether a checkpoint is whole, and what its files say, without loading a tensor or running a pickle's code."""

import io
import json
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

from observatory.core.signals import reraise_if_signalled

STATE = "trainer_state.json"
_UNFINISHED = "checkpoint-is-incomplete.txt"  # lies there while a just-in-time checkpoint is written
_OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin")
_DEEPSPEED_FILES = "global_step*/*mp_rank_*_states.pt"
_MOST_HEADER_BYTES = 100 << 20


def checkpoints_in(folder: Path) -> list[Path]:
    """The newest first."""
    found = [
        path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name) and path.is_dir()
    ]
    return sorted(found, key=step_of, reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def faults_of(checkpoint: Path, ranks: int, model_only: bool, own_weights: bool, own_optimizer: bool) -> list[str]:
    """What Trainer will read, and is missing or cut short. Any other file is the user's own affair.

    A `model_only` checkpoint needs no optimizer, and a subclass may keep its weights or its optimizer in its own way.
    """
    weights = _weight_files(checkpoint)
    random_states = ["rng_state.pth"] if ranks == 1 else [f"rng_state_{rank}.pth" for rank in range(ranks)]
    optimizer = (
        [] if own_optimizer else [*_existing(checkpoint, *_OPTIMIZER_FILES)[:1], *_existing(checkpoint, "scheduler.pt")]
    )
    optional = [*optimizer, *_existing(checkpoint, "config.json", "scaler.pt", *random_states)]
    faults = [
        f"{path.relative_to(checkpoint).as_posix()} is {'cut short' if path.is_file() else 'missing'}"
        for path in (checkpoint / STATE, *weights, *optional)
        if not (path.is_file() and _is_whole(path))
    ]
    if (checkpoint / _UNFINISHED).exists():
        faults.append(f"{_UNFINISHED} says that it was cut off")
    if not (weights or own_weights):
        faults.append("the weights are missing")
    if not (model_only or own_optimizer):
        faults += [f"{name} is missing" for name in _missing_optimizer_files(checkpoint)]
    return faults


def has_optimizer_files(checkpoint: Path) -> bool:
    """Trainer loads the optimizer and the scheduler only if both are there."""
    return not _missing_optimizer_files(checkpoint)


def _existing(folder: Path, *patterns: str) -> list[Path]:
    """Not the `._NAME` that macOS puts beside each file on a foreign disk."""
    found = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return [path for path in found if path.is_file() and not path.name.startswith("._")]


def _weight_files(checkpoint: Path) -> list[Path]:
    """Those of the first format that is there, in Trainer's order."""
    if sharded := _existing(checkpoint, _DEEPSPEED_FILES, "pytorch_model_fsdp.bin", "pytorch_model_fsdp*/.metadata"):
        return sharded
    if whole := _existing(checkpoint, "model.safetensors", "pytorch_model.bin"):
        return whole[:1]
    for index in _existing(checkpoint, "model.safetensors.index.json", "pytorch_model.bin.index.json"):
        shards = json.loads(index.read_bytes()).get("weight_map", {}).values() if _is_whole(index) else ()
        return [index, *(checkpoint / shard for shard in sorted(set(shards)))]
    folders = (checkpoint, *sorted(path for path in checkpoint.iterdir() if path.is_dir()))
    return [path for each in folders for path in _existing(each, "adapter_model.safetensors", "adapter_model.bin")[:1]]


def _missing_optimizer_files(checkpoint: Path) -> list[str]:
    if _existing(checkpoint, _DEEPSPEED_FILES):
        return []
    found = {
        "optimizer.pt": _existing(
            checkpoint, *_OPTIMIZER_FILES, "optimizer*/.metadata", "optimizer.pt_*", "rank*-optimizer.pt"
        ),
        "scheduler.pt": _existing(checkpoint, "scheduler.pt"),
    }
    return [name for name, files in found.items() if not files]


def saved_arguments(checkpoint: Path) -> dict[str, Any]:
    """The plain values, the world size and split_batches of the arguments that wrote it. Empty if it does not tell."""
    try:
        with zipfile.ZipFile(checkpoint / "training_args.bin") as archive:
            data = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        saved = _InertUnpickler(io.BytesIO(data)).load().saved
        saved["world_size"] = getattr(saved.get("distributed_state"), "saved", {}).get("num_processes")
        saved["split_batches"] = getattr(saved.get("accelerator_config"), "saved", {}).get("split_batches")
        return {name: value for name, value in saved.items() if isinstance(value, int | float | str)}
    except Exception as error:
        reraise_if_signalled(error)
        return {}


def saved_world_size(checkpoint: Path) -> int | None:
    """Each rank saves its own random state, but one may have died, or have a disk of its own."""
    if world := saved_arguments(checkpoint).get("world_size"):
        return int(world)
    return 1 if (checkpoint / "rng_state.pth").exists() else len(list(checkpoint.glob("rng_state_*.pth"))) or None


def had_other_ranks(checkpoint: Path, world_size: int) -> bool:
    return saved_world_size(checkpoint) not in (world_size, None)


def lacks_random_state(checkpoint: Path, rank: int, world: int) -> bool:
    """Of one of several ranks. Another's may rightly lie on another disk."""
    return not (checkpoint / f"rng_state_{rank}.pth").exists() and saved_world_size(checkpoint) == world


def _is_whole(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            return isinstance(json.loads(path.read_bytes()), dict)
        if path.suffix == ".safetensors":
            return _safetensors_size(path) == path.stat().st_size
        if path.suffix in (".pt", ".pth", ".bin"):
            with open(path, "rb") as file:
                return file.read(1) == pickle.PROTO or zipfile.is_zipfile(file)  # a zip's directory is at its end
    except (ValueError, KeyError, TypeError, AttributeError):
        return False
    return True


def _safetensors_size(path: Path) -> int:
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, _MOST_HEADER_BYTES)))
    ends = [int(entry["data_offsets"][1]) for name, entry in header.items() if name != "__metadata__"]
    return 8 + length + max(ends, default=0)


class _Inert(dict[object, object]):
    """Takes the place of every class and function that a pickle names."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.saved = state

    def __call__(self, *args: object) -> "_Inert":
        return _Inert()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Inert

    def persistent_load(self, pid: object) -> None:
        return None
