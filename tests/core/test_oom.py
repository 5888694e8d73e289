"""Out-of-memory errors that are plain RuntimeErrors, as their back ends word them."""

import pytest

from observatory.core.oom import is_host_oom, is_oom, requested_bytes

GIB = 1 << 30


@pytest.mark.parametrize(
    ("message", "requested"),
    [
        ("Invalid buffer size: 14.50 GiB", 14.5 * GIB),
        ("Invalid buffer size: 6.00 GB", 6 * GIB),
        ("MPS backend out of memory (MPS allocated: 9.00 GB). Tried to allocate 2.00 GB on private pool.", 2 * GIB),
        ("Triton Error [CUDA]: out of memory", None),
        ("CUDA driver error: out of memory", None),
        ("HIP error: out of memory", None),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", None),
    ],
)
def test_a_device_that_is_full(message, requested):
    error = RuntimeError(message)
    assert (is_oom(error), is_host_oom(error), requested_bytes(error)) == (True, False, requested)


def test_cudnn_can_run_out_on_the_host():
    assert is_host_oom(RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED"))


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered"),
        RuntimeError("CUDA driver error: invalid argument"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"),
        RuntimeError("Invalid buffer size"),
        ValueError("Invalid buffer size: 14.50 GiB"),
    ],
)
def test_another_fault_of_the_same_library_is_none(error):
    assert not is_oom(error)
