"""What a batch holds, and which losses a model returned for it."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from observatory.core.signals import reraise_if_signalled
from observatory.probes.scalars import Scalars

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
            return bounds.diff().count_nonzero()  # trl pads them with empty ones
        if isinstance(positions := batch.get("position_ids"), torch.Tensor) and positions.dim() == 2:
            return (positions == positions[0, :1]).sum()
    return rows


class BatchCounter:
    """Counts samples and tokens. Where to find them is worked out once for each set of keys."""

    def __init__(self, main_input: str, pad_id: int | None) -> None:
        self._main_input, self._pad_id = main_input, pad_id
        self._keys: object = None
        self._by_row: str | None = None
        self._texts: list[tuple[str, str]] = []

    def count(self, batch: Any, into: Scalars) -> None:
        if not isinstance(batch, (dict, Mapping)):
            into.add("samples", rows_of(batch))
            return
        if (keys := list(batch)) != self._keys:
            self._learn(batch, keys)
        first = batch[self._by_row] if self._by_row else None
        shape = first.shape if type(first) is torch.Tensor else None
        into.add("samples", shape[0] if shape else samples_of(batch, self._main_input))
        if self._texts:
            self._count_tokens(batch, into)

    def _learn(self, batch: Mapping[Any, Any], keys: list[Any]) -> None:
        """sentence-transformers has several text inputs, such as `anchor_input_ids`."""
        may_be_packed = "attention_mask" not in batch and ("cu_seq_lens_q" in batch or "position_ids" in batch)
        by_row = next((name for name in (*_BY_ROW, self._main_input, *keys) if name in batch), None)
        texts = [key for key in keys if isinstance(key, str) and key.endswith("input_ids")]
        self._keys, self._by_row = keys, None if may_be_packed else by_row
        self._texts = [(key, key.replace("input_ids", "attention_mask")) for key in texts if key != "decoder_input_ids"]

    def _count_tokens(self, batch: Mapping[str, Any], into: Scalars) -> None:
        for ids_name, mask_name in self._texts:
            if isinstance(ids := batch[ids_name], torch.Tensor):
                into.add("positions", ids.numel())
                if isinstance(mask := batch.get(mask_name), torch.Tensor) and mask.shape == ids.shape:
                    into.add("tokens", (mask != 0).sum(dtype=torch.float32))
                elif self._pad_id is not None:
                    into.add("tokens", (ids != self._pad_id).sum(dtype=torch.float32))
                else:
                    into.add("tokens", ids.numel())


def shallow_copy(batch: Any) -> Any:
    """For a pass that may pop the labels. What cannot be copied, such as a read-only mapping, stays itself."""
    try:
        return copy.copy(batch)
    except Exception as error:
        reraise_if_signalled(error)
        return batch


def tensors_in(batch: object) -> Iterator[torch.Tensor]:
    """A list that begins with a number or a text is taken to hold no tensor."""
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, Mapping):
        for value in batch.values():
            yield from tensors_in(value)
    elif isinstance(batch, list | tuple) and batch and not isinstance(batch[0], int | float | str):
        for item in batch:
            yield from tensors_in(item)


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
