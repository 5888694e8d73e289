"""Labels whose rows of the output layer have never been trained, and are frozen."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from observatory.compat.architectures import saved_vocabulary
from observatory.core.text import counted
from observatory.data.checks.check import UNCHANGED, DataCheck
from observatory.data.checks.tokens import host_matrix
from observatory.engine.rows import HostBatch

_ROWS = 1024  # are read of the table's end, where tokens are added, and as many as a sample of it
_AT_THE_MEAN, _A_TWIN = 0.1, 0.02  # of a usual row's distance from the mean
_LEAST_WIDTH = 8  # narrower rows are that close by chance


class NewTokens(DataCheck):
    title = "Checking added tokens"
    _untrained = torch.empty(0)

    def on_train_start(self) -> None:
        """The one read of the device, before it has any work."""
        models: list[Any] = [each for each in self.loop.model.modules() if hasattr(each, "get_output_embeddings")]
        model, head = next(((each, head) for each in models if (head := _head_of(each)) is not None), (None, None))
        if head is not None and _is_frozen(head) and not self.loop.strategy.is_sharded:
            self._untrained = _untrained_tokens(head.weight.detach(), getattr(model, "config", None))
        if not len(self._untrained):
            self.finish()

    def on_batch(self, batch: HostBatch) -> None:
        labels = host_matrix(batch.data.get("labels")) if isinstance(batch.data, Mapping) else None
        if labels is None:
            self.finish()
        elif used := int(torch.isin(self._untrained, labels.long()).sum()):
            self.finish()
            first, last = int(self._untrained[0]), int(self._untrained[-1])
            self.report(
                "new-tokens-frozen",
                f"The output layer is frozen, and has untrained rows for {counted(len(self._untrained), 'token')}, "
                f"from id {first} to {last}. The labels of one batch held {used} of them, which the model cannot "
                "learn to predict.",
                UNCHANGED,
                untrained_tokens=len(self._untrained),
                first_id=first,
                last_id=last,
            )


def _head_of(model: Any) -> Any:
    try:
        return model.get_output_embeddings()
    except (AttributeError, NotImplementedError):  # a wrapper, or a model without one
        return None


def _is_frozen(head: Any) -> bool:
    """An adapter's wrapper may hold other rows than its base, and a quantized layer cannot be read."""
    if type(head) is not nn.Linear or type(head.weight) is not nn.Parameter or head.weight.is_meta:
        return False
    is_table = head.weight.dim() == 2 and head.weight.size(1) >= _LEAST_WIDTH
    return is_table and not any(weight.requires_grad for weight in head.parameters())


def _untrained_tokens(table: torch.Tensor, config: Any) -> torch.Tensor:
    """Resizing puts new rows at the mean of the old ones, or draws them. Reserved tokens' rows are often all alike."""
    sample, last = table[:: max(len(table) // _ROWS, 1)].cpu().float(), table[-_ROWS:].cpu().float()
    ids, mean = torch.arange(len(table) - len(last), len(table)), sample.mean(0)
    usual = (sample - mean).norm(dim=1).quantile(0.9)
    untrained = (last - mean).norm(dim=1) < _AT_THE_MEAN * usual
    twins = last.diff(dim=0).norm(dim=1) < _A_TWIN * usual
    untrained[1:] |= twins
    untrained[:-1] |= twins
    spread = getattr(config, "initializer_range", None)
    if isinstance(spread, float) and (saved := saved_vocabulary(config)) and saved < len(table):
        added = last[ids >= saved]
        if abs(added.square().mean().sqrt() - spread) < 4 * spread / (2 * added.numel()) ** 0.5:  # still as drawn
            untrained |= ids >= saved
    padding = getattr(config, "pad_token_id", None)  # whose row is zero by design
    return ids[untrained & (ids != (padding if isinstance(padding, int) else -1))]
