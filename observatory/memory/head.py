"""The layer that makes a language model's logits."""

from torch import nn


def output_head(model: nn.Module) -> nn.Module | None:
    """A language model's, by transformers' convention, also within a wrapper of the script's."""
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            head = module.get_output_embeddings()  # type: ignore[operator]
            return head if isinstance(head, nn.Module) else None
    return None
