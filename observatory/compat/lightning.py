"""Private names of what Lightning does around each batch."""

from typing import Any


def metric_gathering(trainer: Any) -> list[tuple[object, str]]:
    return [(trainer._logger_connector, name) for name in ("on_batch_end", "update_train_step_metrics")]
