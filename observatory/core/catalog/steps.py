"""Counting steps, resuming and weighing the loss."""

from observatory.core.catalog.kind import Kind

FINDINGS = {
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
        "The loop would resume at a different position in the data, or with a different RNG state, than it had saved.",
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
}
