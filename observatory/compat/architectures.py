"""What transformers' models and their files tell about themselves, read without importing it."""

import json
import sys
from pathlib import Path
from typing import Any

LOSS_SHIFTS_LABELS = "_loss_shifts_labels"  # of a Trainer of 5.x, which then counts no label of a row's first token


def attention_kernel(model: object) -> str | None:
    return getattr(getattr(model, "config", None), "_attn_implementation", None)


def saved_vocabulary(config: Any) -> int | None:
    """Its size in the checkpoint that the model was loaded from. Only files on this machine are read."""
    if not isinstance(name := getattr(config, "_name_or_path", None), str) or not name:
        return None
    try:
        file: Any = Path(name, "config.json")
        if not file.is_file():
            revision = getattr(config, "_commit_hash", None)
            file = sys.modules["huggingface_hub"].try_to_load_from_cache(name, "config.json", revision=revision)
        saved = json.loads(Path(file).read_text())
        return int(saved.get("text_config", saved)["vocab_size"])
    except (OSError, LookupError, TypeError, ValueError, AttributeError):
        return None
