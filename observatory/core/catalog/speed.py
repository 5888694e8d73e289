"""Where the time goes."""

from observatory.core.catalog.kind import SMALLER_BATCH, Kind

FINDINGS = {
    "input-bound": Kind(
        "warning",
        "Steps wait for the data loader.",
        "Give the DataLoader more workers (dataloader_num_workers in Trainer), and tokenize or decode ahead of time.",
    ),
    "slow-logging": Kind(
        "warning",
        "Logging takes much of the time.",
        "Log less often (logging_steps in Trainer), or move slow work out of logging.",
    ),
    "slow-checkpointing": Kind(
        "warning",
        "Saving checkpoints takes much of the time.",
        "Save less often (save_steps in Trainer), or to a faster disk.",
    ),
    "gc-bound": Kind(
        "warning",
        "Garbage collection takes much of the time.",
        "Keep large datasets in Arrow or NumPy arrays, and do not call gc.collect() on every step.",
    ),
    "offload-bound": Kind(
        "warning",
        "Transfers between the host and the device take much of the time.",
        "Use a smaller batch, fewer trained parameters or a larger device, so that less is offloaded.",
    ),
    "replay-bound": Kind(
        "warning",
        "Out-of-memory retries and reclaiming memory take much of the time.",
        SMALLER_BATCH,
    ),
    "slowdown": Kind(
        "warning",
        "Steps became slower in mid-run, for the same work. A warning from twice the time.",
        "Look for what changed at that step: unfrozen layers, a list that grows, slower storage, or another job.",
    ),
    "gpu-throttled": Kind(
        "warning",
        "The driver throttled the GPU's clocks for much of the run.",
        "Check the GPU's cooling, and its power limit with nvidia-smi -q -d PERFORMANCE.",
    ),
    "padding-heavy": Kind(
        "warning",
        "Most of the input tokens are padding.",
        "Pad each batch to its longest row rather than to max_length, group rows by length, or pack them.",
    ),
    "straggler": Kind(
        "warning",
        "One rank is slower than the others, which wait for it.",
        "Look at that rank's host, storage and GPU, or take its node out of the job.",
    ),
    "slow-step": Kind(
        "info",
        "One step took far longer than usual. `function` is the innermost of your own on the stack meanwhile.",
        "Make that call faster or rarer, or move it to another thread.",
    ),
    "profiled": Kind("info", "The answer to `observatory profile`. `trace` is its file.", "Nothing needs to change."),
    "stall": Kind(
        "warning",
        "No step has ended for far longer than is usual for this run.",
        "Read the stacks in `observatory report`. Among ranks, look for the one that is not in a collective.",
    ),
}
