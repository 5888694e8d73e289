"""Numbers that tell rows apart, and are the same in each process."""

import zlib
from collections.abc import Mapping

import torch

from observatory.data.checks.tokens import IGNORED, Tokens, host_matrix
from observatory.probes.batches import rows_of, tensors_in

_SAMPLED = 61  # values of a row's tensor


def fingerprints(batch: object) -> list[int]:
    """One for each row, or none if the batch has neither tensors on the host nor texts."""
    if isinstance(batch, Mapping) and (ids := host_matrix(batch.get("input_ids"))) is not None:
        if tokens := Tokens.of(batch):  # undoes the draws of a masked model's collator
            ids = ids.long().where(tokens.labels == IGNORED, tokens.labels.long())
        mask = host_matrix(batch.get("attention_mask"))
        ids = ids.long() * (mask != 0) if mask is not None and mask.shape == ids.shape else ids.long()
        parts = [ids.sum(1, True), ids.square().sum(1, True), (ids[:, 1:] * ids[:, :-1]).sum(1, True)]  # any padding
        beside = (each for each in tensors_in(batch) if each.is_floating_point() and _is_readable(each))
        parts += (_sample(each) for each in beside if len(each) == len(ids) and each.shape != ids.shape)  # pictures
    else:
        rows = rows_of(batch) or 0
        parts = [_sample(each) for each in tensors_in(batch) if _is_readable(each) and len(each) == rows]
        parts += (torch.tensor([[_digest(text)] for text in each]) for each in _texts(batch))
    return [hash(tuple(map(tuple, row))) for row in zip(*(part.tolist() for part in parts), strict=False)]


def _texts(batch: object) -> list[list[str] | tuple[str, ...]]:
    columns = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return [
        each
        for each in (batch, *columns)
        if isinstance(each, list | tuple) and each and all(isinstance(text, str) for text in each)
    ]


def _digest(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _is_readable(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested and tensor.dim() * tensor.numel() > 0
    )


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().reshape(len(tensor), -1)
    return flat[:, :: flat.size(1) // _SAMPLED or 1]
