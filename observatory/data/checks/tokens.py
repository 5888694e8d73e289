"""The tokens and labels of a batch, and the tokenizer that made them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

IGNORED = -100


class KnownTokenizer(NamedTuple):
    """Shared by a loop that has been given one."""

    tokenizer: Any


def host_matrix(value: object) -> torch.Tensor | None:
    """That, if it is a matrix of whole numbers on the host."""
    if type(value) is not torch.Tensor or not value.is_cpu or value.is_nested or value.layout != torch.strided:
        return None
    return value if value.dim() == 2 and value.numel() and not value.is_floating_point() else None


class Tokens(NamedTuple):
    ids: torch.Tensor
    labels: torch.Tensor
    is_text: torch.Tensor  # and not padding, as far as a mask tells

    @classmethod
    def of(cls, batch: object) -> "Tokens | None":
        """None unless each token has a place for a label."""
        if isinstance(batch, list | tuple) and len(batch) in (2, 3):  # a wrong guess shows in `predicted`
            batch = {
                "input_ids": batch[0],
                "attention_mask": batch[1] if len(batch) == 3 else None,
                "labels": batch[-1],
            }
        if not isinstance(batch, Mapping):
            return None
        ids, labels, mask = (host_matrix(batch.get(name)) for name in ("input_ids", "labels", "attention_mask"))
        if ids is None or labels is None or ids.shape != labels.shape or ids.size(1) < 2:
            return None
        if ids.dtype not in (torch.int64, torch.int32) or labels.dtype not in (torch.int64, torch.int32):
            return None
        has_mask = mask is not None and mask.shape == ids.shape
        return cls(ids, labels, mask != 0 if mask is not None and has_mask else torch.ones_like(ids, dtype=torch.bool))

    @property
    def labels_copy_ids(self) -> bool:
        return bool(((self.labels == self.ids) | (self.labels == IGNORED)).all())

    def predicted(self) -> torch.Tensor | None:
        """Which tokens a causal model is taught to predict. None if the labels are not the text, shifted or not."""
        is_label = self.labels != IGNORED
        if not self.labels_copy_ids:
            if not ((self.labels[:, :-1] == self.ids[:, 1:]) | ~is_label[:, :-1]).all():
                return None
            is_label = is_label.roll(1, 1)
        is_label[:, 0] = False
        return is_label
