"""A tokenizer, and texts with the faults that the checks of the data look for."""

import torch
import transformers
from tokenizers import Tokenizer, models

from observatory.core.catalog import data
from tests.support.toys import text, warnings

END = 2


def codes():
    """Of the warnings about the data and the loss. Those about speed depend on the machine."""
    return [code for code in warnings() if code in (*data.FINDINGS, "training-diverged", "probe-failed")]


def tokenizer(**special):
    words = Tokenizer(models.WordLevel({f"<{i}>": i for i in range(256)}, unk_token="<0>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def sentences(n, ending=(END,)):
    """Of different lengths, for a collator that pads."""
    return [{"input_ids": [*row["input_ids"][: 4 + i % 8].tolist(), *ending]} for i, row in enumerate(text(n, 16))]


def truncated(n):
    """About half of the rows have lost their answers."""
    return [{name: ids[:20] for name, ids in row.items()} for row in text(n, 40)]


def packed(n, **more):
    positions = torch.cat([torch.arange(length) for length in (5, 7, 4)])
    return [
        {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100), "position_ids": positions} | more
        for ids in (row["input_ids"] for row in text(n, 16))
    ]
