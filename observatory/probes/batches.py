"""What a batch holds, and which losses a model returned for it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

_BY_ROW = ("input_ids", "labels", "attention_mask")
_MOST_LOSSES = 32


def rows_of(batch: object, main_input: str = "input_ids") -> int | None:
    if isinstance(batch, torch.Tensor):
        return batch.shape[0] if batch.dim() else None
    if isinstance(batch, (dict, Mapping)):
        for name in (*_BY_ROW, main_input):
            if name in batch and (rows := rows_of(batch[name])) is not None:
                return rows
        batch = list(batch.values())
    if isinstance(batch, list | tuple):
        return next((rows for item in batch if item is not None and (rows := rows_of(item)) is not None), None)
    return None


def samples_of(batch: object, main_input: str) -> int | torch.Tensor | None:
    """A padding-free batch is one row of several samples."""
    rows = rows_of(batch, main_input)
    if rows == 1 and isinstance(batch, Mapping) and "attention_mask" not in batch:
        if isinstance(bounds := batch.get("cu_seq_lens_q"), torch.Tensor):
            return bounds.numel() - 1
        if isinstance(positions := batch.get("position_ids"), torch.Tensor) and positions.dim() == 2:
            return (positions == positions[0, :1]).sum()
    return rows


def tokens_of(batch: object, pad_id: int | None) -> Iterator[tuple[int | torch.Tensor, int]]:
    """Tokens and positions of each text input: sentence-transformers has several, such as `anchor_input_ids`."""
    if not isinstance(batch, (dict, Mapping)):
        return
    for name, ids in batch.items():
        if not isinstance(name, str) or not name.endswith("input_ids") or not isinstance(ids, torch.Tensor):
            continue
        if name == "decoder_input_ids":
            continue
        mask = batch.get(name.removesuffix("input_ids") + "attention_mask")
        if isinstance(mask, torch.Tensor) and mask.shape == ids.shape:
            yield torch.count_nonzero(mask), ids.numel()
        else:
            yield ids.numel() if pad_id is None else torch.count_nonzero(ids != pad_id), ids.numel()


def elements_of(batch: object) -> int:
    values = batch.values() if isinstance(batch, Mapping) else ()
    return sum(value.numel() for value in values if isinstance(value, torch.Tensor))


def other_losses(output: object, replicas: int = 1) -> dict[str, Any]:
    """Scalars that have "loss" in their name or take part in the gradient, also from a nested `loss_dict`."""
    if isinstance(output, tuple) and hasattr(output, "_asdict"):
        output = output._asdict()
    losses: dict[str, Any] = {}
    for key, value in output.items() if isinstance(output, (dict, Mapping)) else ():
        name = str(key)
        named = "loss" in name.lower()
        if name == "loss" or len(losses) >= _MOST_LOSSES:
            continue
        if isinstance(value, torch.Tensor):
            if value.dim() == 0 and value.is_floating_point() and (named or value.requires_grad):
                losses[name] = value.detach()
            elif named and value.shape == (replicas,) and value.is_floating_point():
                losses[name] = value.detach().mean()
        elif named and isinstance(value, float):
            losses[name] = value
        elif named and isinstance(value, Mapping):
            losses |= other_losses(value, replicas)
    return losses
