"""Telling an out-of-memory error from any other, on every back end."""

import re

_HOST_MARKS = ("DefaultCPUAllocator", "std::bad_alloc")
_DEVICE_MARKS = (
    "MPS backend out of memory",
    "CUDA out of memory",
    "CUDA error: out of memory",
    "HIP out of memory",
    "XPU out of memory",
    "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
)
_REQUEST = re.compile(r"[Tt]ried to allocate ([\d.]+) ?(bytes|[KMG]i?B)")


def is_host_oom(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or _says(error, _HOST_MARKS)


def is_oom(error: BaseException) -> bool:
    by_type = any(kind.__name__ == "OutOfMemoryError" for kind in type(error).__mro__)
    return by_type or is_host_oom(error) or _says(error, _DEVICE_MARKS)


def requested_bytes(error: BaseException) -> int | None:
    match = _REQUEST.search(str(error))
    return round(float(match[1]) * 1024 ** "bKMG".index(match[2][0])) if match else None


def _says(error: BaseException, marks: tuple[str, ...]) -> bool:
    return isinstance(error, RuntimeError) and any(mark in str(error) for mark in marks)


def outcome_of(error: BaseException | None) -> str:
    return "ok" if error is None else "oom" if is_oom(error) else "error"
