"""Batches whose rows hold several samples each, told apart by their positions or their bounds instead of a mask."""

from collections.abc import Mapping
from typing import Any

import torch

_BOUNDS = ("cu_seq_lens_q", "cu_seqlens")


def may_be_packed(batch: Mapping[Any, Any]) -> bool:
    return "attention_mask" not in batch and any(name in batch for name in ("position_ids", *_BOUNDS))


def padding_mask(batch: Mapping[Any, Any], filler_id: int | None) -> torch.Tensor | None:
    """Where the padding is. trl fills a row up with further sequences, of nothing but that token."""
    ids, positions = batch.get("input_ids"), batch.get("position_ids")
    if filler_id is None or not (isinstance(ids, torch.Tensor) and isinstance(positions, torch.Tensor)):
        return None
    if ids.shape != positions.shape:
        return None
    is_text = ids != filler_id
    begins = (positions == 0) & ~is_text & ((so_far := is_text.cumsum(-1)) == so_far[..., -1:])
    return begins.cumsum(-1) > 0


def samples_of(batch: Mapping[Any, Any], rows: int | None, filler: torch.Tensor | None) -> int | torch.Tensor | None:
    positions = batch.get("position_ids")
    bounds = next((batch[name] for name in _BOUNDS if name in batch), None)
    if isinstance(bounds, torch.Tensor):
        sequences = (bounds.diff() > 0).sum()  # trl pads them with empty ones
    elif rows == 1 and isinstance(positions, torch.Tensor) and positions.dim() == 2:
        sequences = (positions == positions[0, :1]).sum()
    else:
        return rows
    return sequences if filler is None else sequences - (filler & (positions == 0)).sum()
