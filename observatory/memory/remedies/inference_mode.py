"""A remedy may act under the user's `torch.inference_mode()`. Tensors made there cannot train, and have no version."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():  # the first turns gradients on
            yield
    else:
        yield
