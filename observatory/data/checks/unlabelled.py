"""Rows from which a causal model learns nothing."""

from collections.abc import Mapping

from observatory.data.checks.check import UNCHANGED, DataCheck
from observatory.data.checks.tokens import Tokens
from observatory.engine.rows import HostBatch

_LEAST_ROWS, _LEAST_SHARE = 8, 0.05
_LEAST_LABELS = 16  # that repeat the text. A masked model's few may do so by chance, and its rows may draw no mask.
_WITHOUT_ANY = 32  # rows, after which no label at all is a fault of any model's


class UnlabelledRows(DataCheck):
    title = "Checking that rows have labels"
    _rows = _empty = _full = _labels = 0

    def on_batch(self, batch: HostBatch) -> None:
        tokens = Tokens.of(batch.data)
        if tokens is None or _has_other_targets(batch.data) or (predicted := tokens.predicted()) is None:
            self.finish()
            return
        has_text = (tokens.is_text.sum(1) > 1) & (tokens.ids != tokens.ids[:, :1]).any(1)  # not a blank line or filler
        is_empty = has_text & ~predicted.any(1)
        self._rows += int(has_text.sum())
        self._empty += int(is_empty.sum())
        self._full += int((is_empty & tokens.is_text.all(1)).sum())
        self._labels += int(predicted.sum())
        is_causal = self._labels >= _LEAST_LABELS or self._empty == self._rows >= _WITHOUT_ANY
        if is_causal and self._empty >= max(_LEAST_ROWS, _LEAST_SHARE * self._rows):
            self.finish()
            self._report()

    def _report(self) -> None:
        is_cut = self._full == self._empty
        self.report(
            "rows-without-labels",
            f"{self._empty} of {self._rows} rows have no label, so nothing is learned from them."
            + " None of them is padded, as when truncation has cut the answers off." * is_cut,
            UNCHANGED,
            advice=None if is_cut else "Check that the code that masks the prompt finds the answer in each row.",
            rows_checked=self._rows,
            rows_affected=self._empty,
        )


def _has_other_targets(batch: object) -> bool:
    """Another loss may learn from such rows."""
    names = {str(name) for name in batch} - {"labels", "shift_labels"} if isinstance(batch, Mapping) else ()
    return any("label" in name or "target" in name for name in names)
