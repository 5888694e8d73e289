"""The private names of accelerate's data loaders and optimizer."""

from typing import Any

# What accelerate puts in place of the optimizer's own step, for the gradient scaler to call.
SCALED_STEP = "_optimizer_patched_step_method"


def drops_last(dispatcher: Any) -> bool:
    return bool(dispatcher._drop_last)


def is_exhausted(dispatcher: Any) -> bool:
    return bool(dispatcher._stop_iteration)
