"""The gradient scale that a checkpoint was trained with, to which its optimizer state and learning rate are fitted."""

import json
from pathlib import Path
from typing import Any

import transformers

from observatory.data import dataloader_state
from observatory.integrations.transformers.resume.checkpoint_files import (
    STATE,
    had_other_ranks,
    saved_arguments,
    saved_world_size,
)

FILE = "observatory_gradient_scale.json"


def write(checkpoint: Path, scale: int, state: Any) -> None:
    content = {"format": 1, "scale": scale, "step": state.global_step, "logged_epoch": state.epoch}
    (checkpoint / FILE).write_text(json.dumps(content), encoding="utf-8")


def recorded(checkpoint: Path) -> int | None:
    """None without our file, or where a run without us has since written over the checkpoint."""
    ours, state = _json(checkpoint / FILE), _json(checkpoint / STATE)
    is_current = ours and (ours["step"], ours["logged_epoch"]) == (state.get("global_step"), state.get("epoch"))
    return int(ours["scale"]) if is_current else None


def trained_with(checkpoint: Path, trainer: Any, stock_scale: int) -> int:
    """As a multiple of the right gradient, for a mean loss that Trainer leaves `stock_scale` times too large."""
    args = trainer.args
    if scale := recorded(checkpoint):
        return scale
    state = type(trainer.state).load_from_json(str(checkpoint / STATE))
    if dataloader_state.read(checkpoint, args.process_index, had_other_ranks(checkpoint, args.world_size), state):
        return 1
    saved, release = saved_arguments(checkpoint), _json(checkpoint / "config.json").get("transformers_version")
    if "gradient_accumulation_steps" not in saved or release not in (None, transformers.__version__):
        return stock_scale  # the files do not tell, so nothing is changed
    ranks = saved_world_size(checkpoint) or args.world_size
    if (saved["gradient_accumulation_steps"], ranks) == (args.gradient_accumulation_steps, args.world_size):
        return stock_scale
    return int(saved["gradient_accumulation_steps"]) * (ranks if saved.get("average_tokens_across_devices") else 1)


def _json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
