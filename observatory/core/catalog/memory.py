"""Memory that runs short."""

from observatory.core.catalog.kind import SMALLER_BATCH, Kind

FINDINGS = {
    "memory-pressure": Kind(
        "warning",
        "Memory in use, plus what a step needs on top, is near the capacity.",
        SMALLER_BATCH,
    ),
    "memory-reclaimed": Kind(
        "info",
        "Garbage collection, emptying the allocator's cache or trimming the host heap freed memory.",
        "If collecting garbage freed it, break the reference cycles that hold tensors. Otherwise leave more room.",
    ),
    "memory-leak": Kind(
        "warning",
        "Memory in use grows by a steady amount each step.",
        "Look for a list, cache or metric that keeps tensors; store loss.item() rather than the loss.",
    ),
    "memory-retained": Kind(
        "warning",
        "The model or optimizer of an earlier Trainer is still alive.",
        "Delete the reference that this finding names before you build the next Trainer.",
    ),
    "oom-recovered": Kind(
        "warning",
        "Memory ran out, and the work was retried in a way that needs less.",
        SMALLER_BATCH,
    ),
    "oom-fatal": Kind(
        "error",
        "Memory ran out, and the run could not go on.",
        "Use a device with more memory, or train fewer parameters.",
    ),
    "kernel-changed": Kind(
        "info",
        "cuDNN was short of workspace memory, and may have chosen a different algorithm. A warning under `exact=True`.",
        "For bit-identical results, leave the device more room: use a smaller batch, or turn on offload yourself.",
    ),
    "remedy-cost": Kind(
        "info",
        "The time and memory that a remedy such as offload trades. A warning if it more than doubles the step time.",
        SMALLER_BATCH,
    ),
    "remedy-lifted": Kind("info", "The memory pressure is gone, so a remedy was removed.", "Nothing needs to change."),
    "slowdown-limit": Kind(
        "error",
        "Remedies made steps slower than `max_slowdown` allows.",
        "Resume with a smaller per_device_train_batch_size, on a larger device, or with a higher max_slowdown.",
    ),
    "gc-scheduled": Kind(
        "info",
        "Garbage collection took over 1% of the time of the steps.",
        "Keep large datasets in Arrow or NumPy arrays rather than in Python objects.",
    ),
}
