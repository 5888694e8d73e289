"""Whether torch's profiler is at work."""

import torch


def is_profiling() -> bool:
    return bool(torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled)  # type: ignore[attr-defined]
