"""The private names of accelerate's data loaders and optimizer."""

from typing import Any

# What accelerate puts in place of the optimizer's own step, for the gradient scaler to call.
SCALED_STEP = "_optimizer_patched_step_method"


def drops_last(dispatcher: Any) -> bool:
    return bool(dispatcher._drop_last)


def is_exhausted(dispatcher: Any) -> bool:
    return bool(dispatcher._stop_iteration)


def prepared_loaders(accelerator: Any) -> list[Any]:
    return list(accelerator._dataloaders)


def has_workers_running(loader: Any) -> bool:
    """Of the torch loader under accelerate's. Only persistent workers run between two epochs."""
    return getattr(loader, "_iterator", None) is not None


def stop_workers(loader: Any) -> None:
    """They end with their iterator, and the next epoch starts new ones."""
    loader._iterator = None
