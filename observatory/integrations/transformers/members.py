"""Our callbacks among a Trainer's, and the handlers that the others have."""

from collections.abc import Iterable
from typing import Any

from transformers import TrainerCallback


def ours_among(trainer: Any) -> list[Any]:
    return [each for each in trainer.callback_handler.callbacks if hasattr(type(each), "observatory_plugins")]


def has_handler(callbacks: Iterable[object], event: str) -> bool:
    """It may be set on the instance, and Trainer takes any object for a callback."""
    handlers = (getattr(callback, event) for callback in callbacks if hasattr(callback, event))
    return any(getattr(handler, "__func__", None) is not getattr(TrainerCallback, event) for handler in handlers)
