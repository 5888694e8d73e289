"""What a finding is, and the catalog of their codes."""

from dataclasses import dataclass, field
from typing import Any, Literal

from observatory.core.privacy import redacted

Severity = Literal["info", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "error")


@dataclass(frozen=True)
class Kind:
    severity: Severity
    meaning: str
    advice: str
    on_every_rank: bool = False  # then only rank 0 logs it


CATALOG: dict[str, Kind] = {
    "steps-miscounted": Kind(
        "warning",
        "Trainer planned fewer optimizer steps than `num_train_epochs` needs.",
        "Upgrade transformers, or choose a gradient_accumulation_steps that divides the batches of an epoch.",
        True,
    ),
    "last-window-dropped": Kind(
        "warning",
        "Trainer would not fetch the last micro-batches of an epoch, or not apply their gradients.",
        "Upgrade transformers, or choose a gradient_accumulation_steps that divides the batches of an epoch.",
        True,
    ),
    "last-window-misweighted": Kind(
        "warning",
        "An epoch's last step has fewer micro-batches, but Trainer divides its loss by `gradient_accumulation_steps`.",
        "Upgrade transformers, or choose a gradient_accumulation_steps that divides the batches of an epoch.",
        True,
    ),
    "epochs-miscounted": Kind(
        "info",
        "With an `IterableDataset`, the epoch that Trainer logs is not the true number of epochs.",
        "Give the dataset a correct __len__, or read progress from the step and max_steps.",
        True,
    ),
    "dataset-length-wrong": Kind(
        "warning",
        "An epoch had more or fewer batches than the dataset's `__len__` says.",
        "Correct the dataset's __len__, or remove it and set max_steps.",
        True,
    ),
    "steps-off-plan": Kind(
        "warning",
        "The run ended at a different step than its arguments imply, and nothing had asked it to stop.",
        "Check the dataset's length against num_train_epochs and max_steps.",
        True,
    ),
    "batch-size-restart": Kind(
        "warning",
        "`auto_find_batch_size` restarted the counters, but not the weights.",
        "Set per_device_train_batch_size to the size that fits and start again, or pass model_init.",
    ),
    "resumed": Kind("info", "The run resumed, and from which position in the data.", "Nothing needs to change.", True),
    "resume-misplaced": Kind(
        "warning",
        "Trainer would resume at a different position in the data, or with a different RNG state, than it had saved.",
        "Resume with the checkpoint's per_device_train_batch_size, gradient_accumulation_steps and world size.",
        True,
    ),
    "checkpoint-incomplete": Kind(
        "warning",
        "A checkpoint has a missing or truncated file.",
        "Pass a complete checkpoint as resume_from_checkpoint. Keep save_total_limit at 2 or more.",
        True,
    ),
    "weights-not-loaded": Kind(
        "warning",
        "On a resume, or for the best model, Trainer did not load weights whose keys in the checkpoint differ.",
        "Build the model with from_pretrained(checkpoint).",
        True,
    ),
    "arguments-overridden": Kind(
        "warning",
        "A resumed run has a new learning rate or other optimizer setting, and Trainer restores the old one.",
        "To change them, load the checkpoint's weights and train without resume_from_checkpoint.",
        True,
    ),
    "correction-unavailable": Kind(
        "warning",
        "A correction or a guard cannot be applied in this run.",
        "Pass the callback to Trainer(callbacks=[...]), and leave Trainer's loop in place.",
        True,
    ),
    "gradient-inflated": Kind(
        "warning",
        "Trainer assumes that the loss is divided by `num_items_in_batch`, and it is not. `info` if only suspected.",
        "Set trainer.model_accepts_loss_kwargs = False, or divide a summed loss by num_items_in_batch.",
        True,
    ),
    "nonfinite-loss": Kind(
        "warning",
        "A training loss was NaN or infinite.",
        "Look for rows whose labels are all masked, and for bad inputs; else lower learning_rate or use bf16=True.",
    ),
    "nonfinite-gradients": Kind(
        "warning",
        "The gradients of an optimizer step were NaN or infinite.",
        "Look for bad inputs at this step; else lower learning_rate or max_grad_norm.",
        True,
    ),
    "training-diverged": Kind(
        "error",
        "`max_skips` optimizer steps in a row had non-finite gradients.",
        "Resume from the last checkpoint with a lower learning_rate, or with the bad rows removed.",
        True,
    ),
    "nonfinite-weights": Kind(
        "error",
        "Weights were NaN or infinite at a checkpoint or at the end of the run.",
        "Resume from the last good checkpoint with a lower learning_rate, or a larger adam_epsilon in fp16.",
        True,
    ),
    "nonfinite-eval-loss": Kind(
        "warning",
        "Batches of an evaluation had a NaN or infinite loss.",
        "Look for rows whose labels are all masked, and for bad inputs, in eval_dataset.",
    ),
    "gradient-never-cleared": Kind(
        "warning",
        "A parameter is in the optimizer but not in the model, so Trainer never clears its gradient.",
        "Make it an attribute of the model. Then it is also clipped, saved, and averaged over the ranks.",
        True,
    ),
    "parameters-without-gradient": Kind(
        "warning",
        "Trainable parameters got no gradient.",
        "Make the loss depend on them, or set requires_grad=False if they are meant to stay as they are.",
        True,
    ),
    "parameters-unchanged": Kind(
        "warning",
        "Trainable parameters got gradients and never changed.",
        "Pass them to the optimizer, keep them in float32 with bf16=True, or raise learning_rate. If grad_norm is 0, "
        "the loss is flat, as with equal rewards.",
        True,
    ),
    "memory-pressure": Kind(
        "warning",
        "Memory in use, plus what a step needs on top, is near the capacity.",
        "Lower per_device_train_batch_size and raise gradient_accumulation_steps by the same factor.",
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
        "Lower per_device_train_batch_size and raise gradient_accumulation_steps by the same factor.",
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
        "Lower per_device_train_batch_size and raise gradient_accumulation_steps by the same factor.",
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
    "warmup-failed": Kind(
        "warning",
        "The allocator warmup of `from_pretrained` could not allocate the model as one block.",
        "Load the model on the host and move it, which needs no large block.",
    ),
    "device-bouncing": Kind(
        "warning",
        "A model is moved back and forth between devices.",
        "Move it once, outside the loop, and move the inputs to it.",
    ),
    "offload-fallback": Kind(
        "warning",
        "Weights did not fit the device, or were offloaded for inference only, so Observatory offloads them itself.",
        "Use a larger device, or load the model in bfloat16.",
    ),
    "placement-impossible": Kind(
        "error",
        "The model cannot train on its device, and cannot be offloaded.",
        "Train fewer parameters, as with LoRA, load the model in bfloat16, or use a larger device.",
    ),
    "meta-execution-device": Kind(
        "warning",
        "A pipeline, or its group offload, chose `meta` as its execution device.",
        "Set a component that you are done with to None, rather than moving it to meta.",
    ),
    "component-on-meta": Kind(
        "error",
        "A pipeline needs a component whose weights were discarded by a move to `meta`.",
        'Pass what it would compute, such as prompt_embeds and negative_prompt_embeds, or park it on "cpu".',
    ),
    "offload-files-foreign": Kind(
        "warning",
        "The offload folder holds files of another model, and diffusers would load those weights instead.",
        "Give each model an offload_to_disk_path of its own.",
    ),
    "offload-hook-bypassed": Kind(
        "info",
        "A component is used or changed by a method other than `forward`, which group offload does not cover.",
        'Use offload_type="leaf_level" for this component.',
    ),
    "offloaded-weights-saved": Kind(
        "info",
        "A model was saved while its weights were on disk, and only placeholders in memory.",
        "Save the model before you offload it to disk.",
    ),
    "nonfinite-latents": Kind(
        "warning",
        "The latents of a denoising step were NaN or infinite.",
        "Load the pipeline in bfloat16 or float32 rather than float16, and check any LoRA or fine-tuned weights.",
    ),
    "input-bound": Kind(
        "warning",
        "Steps wait for the data loader.",
        "Raise dataloader_num_workers, and tokenize or decode ahead of time.",
    ),
    "slow-logging": Kind(
        "warning", "Logging takes much of the time.", "Raise logging_steps, or move slow work out of on_log."
    ),
    "slow-checkpointing": Kind(
        "warning",
        "Saving checkpoints takes much of the time.",
        "Raise save_steps, or put output_dir on a faster disk.",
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
        "Lower per_device_train_batch_size and raise gradient_accumulation_steps by the same factor.",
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
    "stall": Kind(
        "warning",
        "No step has ended for far longer than is usual for this run.",
        "Read the stacks in `observatory report`. Among ranks, look for the one that is not in a collective.",
    ),
    "sigterm-handled": Kind(
        "info", "A SIGTERM arrived, and the script's own handler dealt with it.", "Nothing needs to change.", True
    ),
    "export-failed": Kind(
        "warning",
        "The record or an exporter could not be written to.",
        "Check the address, port or folder that is named. Training is not affected.",
    ),
    "extension-failed": Kind(
        "warning",
        "One of your `detectors`, `sinks` or `on_finding` raised or blocked, and was turned off.",
        "Fix the function that is named, or catch its errors inside it. Training and the record are not affected.",
    ),
    "probe-failed": Kind(
        "warning",
        "A plugin or probe of Observatory raised, or did not find what it hooks, and was turned off.",
        "Report it to Observatory's maintainers, with your torch and transformers versions.",
    ),
}


@dataclass(frozen=True)
class Finding:
    """Something that went wrong in a run, or that Observatory changed.

    Args:
        code: A short name for the kind of finding, such as `"oom-recovered"`. Your detectors choose their own.
        severity: `"info"`, `"warning"` or `"error"`.
        step: The optimizer step, from 1, or None for the whole run. A detector's defaults to the step of its event.
        message: What happened.
        evidence: The figures behind it, as values that JSON can hold.
        action: What was done about it.
        advice: What to change so that it does not happen again.
        corrected: Whether the fault was fixed or survived. None in a record that does not say.

    Example:
        ```python
        Finding("loss-spike", "warning", 120, "The loss tripled.", {"loss": 9.3}, advice="Lower learning_rate.")
        ```
    """

    code: str
    severity: Severity = "warning"
    step: int | None = None
    message: str = ""
    evidence: dict[str, Any] = field(default_factory=dict)
    action: str = ""
    advice: str = ""
    corrected: bool | None = False


def finding(
    code: str,
    step: int | None,
    message: str,
    action: str,
    *,
    severity: Severity | None = None,
    advice: str | None = None,
    corrected: bool = False,
    **evidence: object,
) -> Finding:
    """Builds a finding with the catalog's defaults. Evidence that was not measured is left out.

    `corrected` means that the fault was fixed or survived, and not only reported, limited or met with a stop.
    """
    kind = CATALOG[code]
    measured = {name: value for name, value in evidence.items() if value is not None}
    message, action = redacted(message), redacted(action)
    return Finding(code, severity or kind.severity, step, message, measured, action, advice or kind.advice, corrected)


class FirstTime(set[object]):
    """A set that, when called with an item, adds it and returns whether it was new."""

    def __call__(self, subject: object) -> bool:
        is_new = subject not in self
        self.add(subject)
        return is_new


class Repeats:
    """Rate-limits a finding that recurs: the first ten are reported, and then each power of two."""

    def __init__(self) -> None:
        self.count = 0

    def speaks(self) -> bool:
        self.count += 1
        return self.count <= 10 or self.count.bit_count() == 1
