"""Out-of-memory errors from within the CPU's kernels, for ranks that have no device to run short of."""

import contextlib
import itertools

import torch

# Of the forward and the backward pass, of clipping, and of an unfused AdamW.
OPERATORS = ("mm", "addmm", "silu_backward", "embedding_dense_backward", "linalg_vector_norm", "sqrt")


@contextlib.contextmanager
def refusing(every):
    """Each `every`th call of these operators fails before it has done anything. Yields the names of those that did."""
    library, calls, refused = torch.library.Library("aten", "IMPL"), itertools.count(1), []

    def failing(name, kernel):
        def call(keys, *args, **kwargs):
            if next(calls) % every == 0:
                refused.append(name)
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")
            return kernel.call_boxed(keys, *args, **kwargs)

        return call

    for name in OPERATORS:
        library.impl(name, failing(name, torch.library.get_kernel(f"aten::{name}", "CPU")), "CPU", with_keyset=True)
    try:
        yield refused
    finally:
        library._destroy()
