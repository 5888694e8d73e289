"""Private names by which a transformers model tells where its weights came from. Nothing here imports transformers."""

import re
from typing import Any

import torch

SAVE_WEIGHTS = "_save"  # the method of Trainer that writes the model


def was_loaded(weight: torch.Tensor) -> bool:
    """From transformers 5, `from_pretrained` marks what it found. False tells nothing."""
    return bool(getattr(weight, "_is_hf_initialized", False))


def source_of(config: Any) -> tuple[str, str | None]:
    """The folder or the name on the Hub, and the revision there."""
    return str(getattr(config, "_name_or_path", "")), getattr(config, "_commit_hash", None)


def is_absent_on_purpose(model: Any, name: str) -> bool:
    patterns = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    return any(re.search(pattern, name) for pattern in patterns)


def without_wrappers(name: str) -> str:
    """A tensor's name, without what torch and peft put around a module."""
    return re.sub(r"(^|(?<=\.))(_orig_mod|_checkpoint_wrapped_module|base_layer|original_module)\.", "", name)
