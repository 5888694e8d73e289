"""An end token that is masked along with the padding."""

import contextlib
import functools

import torch

from observatory.data.checks.check import UNCHANGED, DataCheck
from observatory.data.checks.tokens import KnownTokenizer, Tokens
from observatory.engine.rows import HostBatch

_CONFIGS = ("config", "generation_config")
_LEAST_ROWS, _LEAST_OF_AN_EPOCH = 16, 4
_LEAST_SHARE = 0.25  # in concatenated text a row ends with a document only by chance


class EndToken(DataCheck):
    title = "Checking the end token"
    _rows = _masked = 0

    def on_batch(self, batch: HostBatch) -> None:
        tokens = Tokens.of(batch.data)
        if tokens is None or (predicted := tokens.predicted()) is None:
            self.finish()
            return
        ends, special = self._ends_and_special
        if not len(ends) or torch.isin(tokens.labels, ends).any():
            self.finish()
            return
        ids, width = tokens.ids, tokens.ids.size(1)
        last = (predicted * torch.arange(width)).amax(1, keepdim=True)
        is_masked = (last > 0) & torch.isin(ids.gather(1, (last + 1).clamp(max=width - 1)), ends)
        # A chat template may close a turn with a token of its own, and a newline.
        has_own_end = torch.isin(ids.gather(1, torch.cat([last, (last - 1).clamp(min=0)], 1)), special).any(1)
        self._rows += len(ids)
        self._masked += int((is_masked[:, 0] & ~has_own_end).sum())
        self._judge(_LEAST_ROWS)

    def on_epoch_end(self) -> None:
        if self.is_listening:
            self._judge(_LEAST_OF_AN_EPOCH)

    def _judge(self, least: int) -> None:
        if self._masked >= max(least, _LEAST_SHARE * self._rows):
            self.finish()
            self.report(
                "eos-never-learned",
                f"In {self._masked} of {self._rows} rows the end token follows the last label and is masked, and in "
                "none is it a label. The model does not learn to stop.",
                UNCHANGED,
                rows_checked=self._rows,
                rows_affected=self._masked,
            )

    @functools.cached_property
    def _ends_and_special(self) -> tuple[torch.Tensor, torch.Tensor]:
        known, collator = self.find(KnownTokenizer), getattr(self.loop.train_loader, "collate_fn", None)
        tokenizer = known.tokenizer if known else getattr(collator, "tokenizer", None)
        configs = (getattr(part, name, None) for part in self.loop.model.modules() for name in _CONFIGS)
        ends = _end_tokens(tokenizer) or sorted({token for config in configs for token in _end_tokens(config)})
        special = set(getattr(tokenizer, "all_special_ids", ()))
        with contextlib.suppress(NotImplementedError):  # Mistral's
            special.update(getattr(tokenizer, "added_tokens_decoder", ()))
        special -= {None, getattr(tokenizer, "unk_token_id", None)}
        return torch.tensor(ends, dtype=torch.long), torch.tensor(list(special), dtype=torch.long)


def _end_tokens(owner: object) -> list[int]:
    found = getattr(owner, "eos_token_id", None)
    return [token for token in (found if isinstance(found, list | tuple) else [found]) if isinstance(token, int)]
