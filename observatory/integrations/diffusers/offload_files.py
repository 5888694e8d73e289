"""Group offload to disk names its files by layer alone, and leaves only placeholders in memory."""

import contextlib
import hashlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from observatory.compat.diffusers import mark_unwritten
from observatory.core.findings import finding
from observatory.core.patching import Call
from observatory.core.settings import Settings
from observatory.core.text import size
from observatory.integrations.diffusers.components import settings_for
from observatory.runtime import ambient

SWITCH = "group-offload"
_on_disk = WeakIdKeyDictionary()  # for each tensor, its file and its key there
_named_folders: set[tuple[str, int]] = set()


def remember(group: Any) -> None:
    for tensor, key in group.tensor_to_key.items():
        _on_disk[tensor] = group.safetensors_file_path, key


def stored(tensor: torch.Tensor) -> torch.Tensor | None:
    if tensor not in _on_disk:
        return None
    path, key = _on_disk[tensor]
    with safe_open(path, "pt") as file:
        value: torch.Tensor = file.get_tensor(key)
    return value


def claim_file(group: Any, owner: int, settings: Settings) -> None:
    """Before a group's first offload, which would discard its weights if a file of that name is there."""
    path = Path(group.safetensors_file_path)
    is_regrouped = any(tensor in _on_disk for tensor in group.tensor_to_key)  # as when a LoRA is loaded
    if is_regrouped and not settings.allows(SWITCH):
        return
    for tensor in group.tensor_to_key if is_regrouped else ():
        if (value := stored(tensor)) is not None:
            tensor.data = value
    if path.exists() and not _holds(path, group.key_to_tensor):
        if settings.allows(SWITCH):
            group.safetensors_file_path = str(_own_file(path, group.key_to_tensor))
        if not is_regrouped and (str(path.parent), owner) not in _named_folders:
            _named_folders.add((str(path.parent), owner))
            action = "This model's weights go to files of their own beside them. Nothing was deleted."
            message = f"{path} holds other weights than this model's, and diffusers would run those in its place."
            fixes = settings.allows(SWITCH)
            action = action if fixes else settings.why_not(SWITCH)
            ambient.tell(
                finding("offload-files-foreign", None, message, action, corrected=fixes, folder=str(path.parent))
            )
    remember(group)


def state_dict(module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """With the values from disk in place of the placeholders. They are mapped, not read."""
    state, prefix, settings = call(*args, **kwargs), kwargs.get("prefix", ""), settings_for(module)
    tensors = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    away = {prefix + name: tensor for name, tensor in tensors if prefix + name in state and tensor in _on_disk}
    if away and not kwargs.get("keep_vars"):
        if settings.allows(SWITCH):
            values = {tensor: stored(tensor) for tensor in away.values()}  # once each, so that tied weights stay tied
            state.update({name: values[tensor] for name, tensor in away.items()})
        amount = sum(tensor.nbytes for tensor in set(away.values()))
        found = finding(
            "offloaded-weights-saved",
            None,
            f"{size(amount)} of {type(module).__name__} are on disk, and its state_dict would hold garbage for them.",
            "They were read back from the offload files." if settings.allows(SWITCH) else settings.why_not(SWITCH),
            severity=None if settings.allows(SWITCH) else "error",
            corrected=settings.allows(SWITCH),
        )
        ambient.tell(found)
    return state


@contextlib.contextmanager
def editing(model: nn.Module, groups: Collection[Any], method: str) -> Iterator[None]:
    """With the values from disk in place of the placeholders, and what has changed written to new files afterwards."""
    away = {tensor for group in groups for tensor in group.key_to_tensor.values() if tensor in _on_disk}
    settings = settings_for(model)
    if away:
        amount, fixes = sum(tensor.nbytes for tensor in away), settings.allows(SWITCH)
        found = finding(
            "offload-hook-bypassed",
            None,
            f"{size(amount)} of {type(model).__name__} are on disk, and what {method}() does to them would be lost.",
            "They were read back for it, and are in new files if changed." if fixes else settings.why_not(SWITCH),
            severity=None if fixes else "error",
            corrected=fixes,
            advice="Change the weights before you offload them to disk.",
            bytes=amount,
        )
        ambient.tell(found)
    if not (away and settings.allows(SWITCH)):
        yield
        return
    for tensor in away:
        tensor.data = stored(tensor)  # mapped privately, so a write does not reach the file
        del _on_disk[tensor]
    try:
        yield
    finally:
        for group in groups:
            if not _holds(path := Path(group.safetensors_file_path), group.key_to_tensor):
                group.safetensors_file_path = str(_own_file(path, group.key_to_tensor))
            mark_unwritten(group)
        for group in groups:
            group.offload_()


def holds_any(model: nn.Module, names: Collection[str]) -> bool:
    return any(name in names and w in _on_disk for name, w in model.named_parameters(remove_duplicate=False))


def _holds(path: Path, tensors: dict[str, torch.Tensor]) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return set(file.keys()) == tensors.keys() and all(_same(file.get_tensor(k), t) for k, t in tensors.items())
    except (SafetensorError, OSError):  # cut short
        return False


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(_bytes(a), _bytes(b))


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)


def _own_file(taken: Path, tensors: dict[str, torch.Tensor]) -> Path:
    """Named by content, so that the next run of this model finds it again and the folder does not grow."""
    digest = hashlib.sha256()
    for tensor in tensors.values():
        digest.update(_bytes(tensor).numpy().data)
    stem = "_".join(taken.stem.split("_")[:2])  # without an earlier digest
    while (path := taken.with_stem(f"{stem}_{digest.hexdigest()[:16]}")).exists() and not _holds(path, tensors):
        digest.update(b"taken")
    return path
