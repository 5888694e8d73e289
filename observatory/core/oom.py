"""Telling an out-of-memory error from any other, on every back end."""

import re
import weakref

_HOST_MARKS = ("DefaultCPUAllocator", "std::bad_alloc", "CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED")
_DEVICE_MARKS = (
    "MPS backend out of memory",
    "Invalid buffer size: ",  # MPS, of one block that is too large
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUDA driver error: out of memory",
    "[CUDA]: out of memory",  # Triton
    "HIP out of memory",
    "HIP error: out of memory",
    "XPU out of memory",
    "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
)
_REQUEST = re.compile(r"(?:[Tt]ried to allocate|Invalid buffer size:) ([\d.]+) ?(bytes|[KMG]i?B)")
_seen = weakref.WeakValueDictionary[int, BaseException]()  # by id
_refusals_seen = 0


def is_host_oom(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or _says(error, _HOST_MARKS)


def is_oom(error: BaseException) -> bool:
    """Every handler of ours asks this, so here the allocator's errors are counted too, each once."""
    global _refusals_seen
    if not any(kind.__name__ == "OutOfMemoryError" for kind in type(error).__mro__):
        return is_host_oom(error) or _says(error, _DEVICE_MARKS)
    if id(error) not in _seen and hasattr(error, "__weakref__"):
        _seen[id(error)] = error
        _refusals_seen += 1
    return True


def refusals_seen() -> int:
    """In this process, as the allocator's own count is."""
    return _refusals_seen


def requested_bytes(error: BaseException) -> int | None:
    match = _REQUEST.search(str(error))
    return round(float(match[1]) * 1024 ** "bKMG".index(match[2][0])) if match else None


def _says(error: BaseException, marks: tuple[str, ...]) -> bool:
    return isinstance(error, RuntimeError) and any(mark in str(error) for mark in marks)


def outcome_of(error: BaseException | None) -> str:
    return "ok" if error is None else "oom" if is_oom(error) else "error"
