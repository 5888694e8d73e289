"""What the catalog says of one finding code."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["info", "warning", "error"]


@dataclass(frozen=True)
class Kind:
    severity: Severity
    meaning: str
    advice: str
    on_every_rank: bool = False  # then only rank 0 logs it


SMALLER_BATCH = (
    "Lower the batch size (per_device_train_batch_size in Trainer), and raise gradient accumulation by the same factor."
)
