"""Losses, gradients and weights that go wrong."""

from observatory.core.catalog.kind import Kind

FINDINGS = {
    "nonfinite-loss": Kind(
        "warning",
        "A training loss was NaN or infinite.",
        "Look for rows whose labels are all masked, and for bad inputs; else lower the learning rate, or use bf16.",
    ),
    "nonfinite-gradients": Kind(
        "warning",
        "The gradients of an optimizer step were NaN or infinite. `module` is the first whose output or gradient was, "
        "and `rows` are the step's indices in the dataset.",
        "Look for bad inputs at this step; else lower the learning rate, or clip the gradients harder.",
        True,
    ),
    "training-diverged": Kind(
        "error",
        "The loss rose far above where it had been and stayed there, or `max_skips` optimizer steps in a row had "
        "non-finite gradients.",
        "Resume from a checkpoint before it with a lower learning rate, or with the bad rows removed.",
        True,
    ),
    "nonfinite-weights": Kind(
        "error",
        "Weights were NaN or infinite at a checkpoint or at the end of the run.",
        "Resume from the last good checkpoint with a lower learning rate, or a larger epsilon for Adam in fp16.",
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
        "Pass them to the optimizer, keep them in float32 under autocast, or raise the learning rate. "
        "If grad_norm is 0, the loss is flat, as with equal rewards.",
        True,
    ),
    "updates-lost": Kind(
        "warning",
        "Most updates of 16-bit weights are too small to change them, and are rounded away.",
        "Keep the trained weights in float32, with autocast for speed (bf16=True in Trainer). Or use an optimizer with "
        "stochastic rounding or Kahan summation.",
        True,
    ),
    "ranks-drifted": Kind(
        "warning",
        "Replicas of the model hold different weights. `info` where the script may mean that.",
        "Call the model through its DistributedDataParallel wrapper, not through .module, and change weights and "
        "gradients alike on all ranks.",
    ),
    "weights-not-saved": Kind(
        "warning",
        "An adapter is saved without weights that were trained, or that its base checkpoint lacks.",
        "Name their modules in the adapter's modules_to_save.",
    ),
    "checkpoint-of-another-run": Kind(
        "warning",
        "`resume_from_checkpoint=True` took a checkpoint that an earlier run left in the folder.",
        "Pass the path of the right checkpoint as resume_from_checkpoint, and give each run its own output_dir.",
    ),
    "best-metric-reversed": Kind(
        "warning",
        "The model with the largest error, or with the smallest score, is kept as the best.",
        "Set greater_is_better to False for an error, and to True for a score.",
        True,
    ),
}
