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
_WEIGHTS = re.compile(r"(adapter_)?model.*\.(safetensors|bin)|pytorch_model.*\.bin|.*model_states\.pt")
_MOST_HEADER_BYTES = 100 << 20


def checkpoints_in(folder: Path) -> list[Path]:
    """The newest first."""
    found = [
        path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name) and path.is_dir()
    ]
    return sorted(found, key=step_of, reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def faults_of(checkpoint: Path, model_only: bool, own_weights: bool, own_optimizer: bool) -> list[str]:
    """What is missing or cut short. A `model_only` run saves no optimizer, and a subclass may have files of its own."""
    files, names = _listing(checkpoint)
    faults = [f"{name} is cut short" for name, path in zip(names, files, strict=True) if not _is_whole(path)]
    if _UNFINISHED in names:
        faults.append(f"{_UNFINISHED} says that it was cut off")
    if STATE not in names:
        faults.append(f"{STATE} is missing")
    if not (own_weights or any(_WEIGHTS.fullmatch(path.name) for path in files) or _has_shards(names, "model")):
        faults.append("the weights are missing")
    for index in (path for path in files if path.name.endswith(".index.json") and _is_whole(path)):
        shards = set(json.loads(index.read_bytes()).get("weight_map", {}).values())
        faults += [f"{shard} is missing" for shard in sorted(shards) if not (index.parent / shard).is_file()]
    sharded = [name for name in names if re.fullmatch(r"(pytorch_)?model-\d+-of-\d+\.\w+", name)]
    if sharded and not any(name.endswith(".index.json") for name in names):
        faults.append("the index of the weights is missing")
    if not (saved_arguments(checkpoint).get("save_only_model", model_only) or own_optimizer):
        faults += [f"{name} is missing" for name in _missing_optimizer_files(names)]
    return faults


def has_optimizer_files(checkpoint: Path) -> bool:
    """Trainer loads the optimizer and the scheduler only if both are there."""
    _, names = _listing(checkpoint)
    return not _missing_optimizer_files(names)


def _listing(checkpoint: Path) -> tuple[list[Path], list[str]]:
    files = [path for path in checkpoint.rglob("*") if path.is_file()]
    return files, [path.relative_to(checkpoint).as_posix() for path in files]


def _missing_optimizer_files(names: list[str]) -> list[str]:
    if any(name.startswith("global_step") for name in names):  # DeepSpeed's
        return []
    found = {"optimizer.pt": any("optimizer" in name for name in names), "scheduler.pt": "scheduler.pt" in names}
    return [name for name, is_there in found.items() if not is_there]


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


def lacks_random_state(checkpoint: Path, rank: int, world: int) -> bool:
    """Of one of several ranks. Another's may rightly lie on another disk."""
    return not (checkpoint / f"rng_state_{rank}.pth").exists() and saved_world_size(checkpoint) == world


def _has_shards(names: list[str], kind: str) -> bool:
    return any(kind in name and name.endswith("/.metadata") for name in names)


def _is_whole(path: Path) -> bool:
    try:
        if path.name == STATE or path.name.endswith(".index.json"):
            return isinstance(json.loads(path.read_bytes()), dict)
        if path.suffix == ".safetensors":
            return _safetensors_size(path) == path.stat().st_size
        if path.suffix in (".pt", ".pth") or (path.suffix == ".bin" and _WEIGHTS.fullmatch(path.name)):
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
