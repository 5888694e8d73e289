"""Rows and labels that teach something else than was meant."""

from observatory.core.catalog.kind import Kind

FINDINGS = {
    "eos-never-learned": Kind(
        "warning",
        "Rows end in the end token, and it is never a label, so the model does not learn to stop.",
        "End each row with the end token, and mask padding by attention_mask and not by its id, or give the tokenizer "
        "a pad token of its own.",
        True,
    ),
    "rows-without-labels": Kind(
        "warning",
        "Many rows of a causal language model have no label, as when truncation has cut their answers off.",
        "Raise the maximum length, truncate the prompt and not the answer, or filter such rows out.",
        True,
    ),
    "labels-not-shifted": Kind(
        "warning",
        "With label smoothing, Trainer does not shift the labels of a causal model whose class name it does not know.",
        "Set label_smoothing_factor=0, or compute the smoothed loss in a compute_loss_func that shifts the labels.",
        True,
    ),
    "packed-rows-attend": Kind(
        "warning",
        "Sequences that are packed into one row attend to each other.",
        "Pass a block-diagonal 4D attention_mask. Or pass position_ids with no attention_mask and use_cache=False, "
        "to a model and release that read the borders from them, as with flash attention.",
        True,
    ),
    "rows-repeated": Kind(
        "warning",
        "Each of the data loader's workers, or each rank, yields the same rows.",
        "Split a stream by torch.utils.data.get_worker_info(), and the data of several ranks by a DistributedSampler.",
        True,
    ),
    "rows-dropped": Kind(
        "warning",
        "Data that was split by rank is split again, so most of it is never trained on.",
        "Split it once: give each rank the whole dataset, or keep the loader from splitting it.",
        True,
    ),
    "new-tokens-frozen": Kind(
        "warning",
        "Added tokens are labels, and their rows of the output layer are untrained and frozen.",
        "Train the embeddings and the output layer. With peft, name both in modules_to_save, or the new ids in "
        "trainable_token_indices.",
        True,
    ),
    "loss-spike": Kind(
        "warning",
        "The loss of a step was far above those before it, and then fell again.",
        "Look at the rows of that step. If they are sound, lower the learning rate, or clip the gradients harder.",
    ),
}
