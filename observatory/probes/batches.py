"""What a batch holds, and which losses a model returned for it."""

import copy
from collections.abc import Mapping
from typing import Any, TypeGuard

import torch

from observatory.core.signals import reraise_if_signalled
from observatory.probes import packing
from observatory.probes.scalars import Scalars

_BY_ROW = ("input_ids", "labels", "attention_mask")
_MOST_LOSSES = 32


def rows_of(batch: object) -> int | None:
    """The batch size, by its first tensor."""
    if isinstance(batch, torch.Tensor):
        return batch.size(0) if batch.dim() else None
    if isinstance(batch, Mapping):
        for name in _BY_ROW:
            if name in batch and (rows := rows_of(batch[name])) is not None:
                return rows
        batch = list(batch.values())
    if isinstance(batch, list | tuple):
        return next((rows for item in batch if item is not None and (rows := rows_of(item)) is not None), None)
    return None


def _has_rows(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def _counts_each_row(name: str, value: torch.Tensor) -> bool:
    """Labels may be joined into one sequence, as for CTC, and then their lengths come beside them."""
    return name.endswith(("_lengths", "_lens")) and not (name.startswith("cu_") or value.is_floating_point())


def _key_with_rows(batch: Mapping[Any, Any], main_input: str) -> Any:
    """The key of a tensor with a row for each sample, or None. A list, as of each picture's boxes, does not tell."""
    lengths = {key: value.size(0) for key, value in batch.items() if _has_rows(value)}
    texts = (key for key in lengths if str(key).endswith("input_ids"))
    counts = (key for key in lengths if _counts_each_row(str(key), batch[key]))
    if named := next((key for key in ("input_ids", *counts, *_BY_ROW, main_input, *texts) if key in lengths), None):
        return named
    return next(iter(lengths)) if len(set(lengths.values())) == 1 else None


def _samples_of(batch: object, main_input: str) -> int | None:
    if isinstance(batch, list | tuple):
        batch = dict(enumerate(batch))
    if not isinstance(batch, Mapping):
        return batch.size(0) if _has_rows(batch) else None
    if (key := _key_with_rows(batch, main_input)) is not None:
        return int(batch[key].size(0))
    nested = (value.get("input_ids") for value in batch.values() if isinstance(value, Mapping))
    return next((ids.size(0) for ids in nested if _has_rows(ids) and ids.dim() > 1), None)


class BatchCounter:
    """Counts samples and tokens. Where to find them is worked out once for each set of keys."""

    def __init__(self, main_input: str, pad_id: int | None, filler_id: int | None) -> None:
        """`pad_id` is nothing but padding. `filler_id` is what the collator pads with, which may also end a text."""
        self._main_input, self._pad_id, self._filler_id = main_input, pad_id, filler_id
        self._keys: object = None
        self._by_row: Any = None
        self._may_be_packed = self._is_prompt = False
        self._texts: list[tuple[str, str]] = []

    @classmethod
    def of(cls, model: object, collator: object = None) -> "BatchCounter":
        config = getattr(model, "config", None)
        pad, end = getattr(config, "pad_token_id", None), getattr(config, "eos_token_id", None)
        # Where padding shares its id with the end of text, only a mask can tell them apart.
        pad = pad if isinstance(pad, int) and pad not in (end if isinstance(end, list) else [end]) else None
        filler = getattr(collator, "pad_token_id", None)
        return cls(getattr(model, "main_input_name", "input_ids"), pad, filler if isinstance(filler, int) else None)

    def count(self, batch: Any, into: Scalars) -> None:
        if not isinstance(batch, Mapping):
            into.add("samples", _samples_of(batch, self._main_input))
            return
        if (keys := [*batch]) != self._keys:
            self._learn(batch, keys)
        try:
            rows = None if self._by_row is None else batch[self._by_row].size(0)
        except (AttributeError, TypeError, IndexError, RuntimeError):  # it has no rows this time, or is nested
            rows = None
        rows = rows or _samples_of(batch, self._main_input)
        filler = None
        if self._may_be_packed:
            filler = packing.padding_mask(batch, self._filler_id)
            into.add("samples", packing.samples_of(batch, rows, filler))
        else:
            into.add("samples", rows)
        if self._texts:
            self._count_tokens(batch, into, filler)

    def _learn(self, batch: Mapping[Any, Any], keys: list[Any]) -> None:
        """sentence-transformers has several text inputs, such as `anchor_input_ids`."""
        texts = [key for key in keys if isinstance(key, str) and key.endswith("input_ids")]
        self._keys, self._by_row = keys, _key_with_rows(batch, self._main_input)
        self._is_prompt = "pixel_values" in keys and "labels" not in keys  # padded on purpose, and little of the work
        self._may_be_packed = packing.may_be_packed(batch)
        self._texts = [(key, key.replace("input_ids", "attention_mask")) for key in texts if key != "decoder_input_ids"]

    def _count_tokens(self, batch: Mapping[str, Any], into: Scalars, filler: torch.Tensor | None) -> None:
        for ids_name, mask_name in self._texts:
            if isinstance(ids := batch[ids_name], torch.Tensor):
                into.add("positions", None if self._is_prompt else ids.numel())
                if isinstance(mask := batch.get(mask_name), torch.Tensor) and mask.shape == ids.shape:
                    into.add("tokens", (mask != 0).sum(dtype=torch.float32))
                elif filler is not None and ids_name == "input_ids":
                    into.add("tokens", (~filler).sum(dtype=torch.float32))
                elif self._pad_id is not None:
                    into.add("tokens", (ids != self._pad_id).sum(dtype=torch.float32))
                elif mask is None:  # one of another shape may hide padding, in a way that only the model knows
                    into.add("tokens", ids.numel())


def shallow_copy(batch: Any) -> Any:
    """For a forward pass that may pop the labels. What cannot be copied, such as a read-only mapping, stays itself."""
    try:
        return copy.copy(batch)
    except Exception as error:
        reraise_if_signalled(error)
        return batch


def tensors_in(batch: object) -> list[torch.Tensor]:
    """A list that begins with a number or a text is taken to hold no tensor."""
    if isinstance(batch, torch.Tensor):
        return [batch]
    if isinstance(batch, Mapping):
        return [tensor for value in batch.values() for tensor in tensors_in(value)]
    if isinstance(batch, list | tuple) and batch and not isinstance(batch[0], int | float | str):
        return [tensor for item in batch for tensor in tensors_in(item)]
    return []


def elements_of(batch: object) -> int:
    values = batch.values() if isinstance(batch, Mapping) else ()
    return sum(value.numel() for value in values if isinstance(value, torch.Tensor))


def other_losses(output: object, replicas: int = 1) -> dict[str, Any]:
    """Scalars that have "loss" in their name or take part in the gradient, also from a nested `loss_dict`."""
    if isinstance(output, tuple) and hasattr(output, "_asdict"):
        output = output._asdict()
    losses: dict[str, Any] = {}
    for key, value in output.items() if isinstance(output, Mapping) else ():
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
