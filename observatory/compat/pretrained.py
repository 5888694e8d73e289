"""Private names of transformers' models that are needed without importing transformers."""

CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # the attribute through which a layer checkpoints itself
