"""Copies of many small tensors in one block, so that a few kernels take or restore them all."""

import torch

from observatory.compat.torch import foreach_copy


class FlatBuffer:
    """Room for a copy of each tensor in `like`. They must have one dtype and be on one device."""

    def __init__(self, like: list[torch.Tensor]) -> None:
        self._block, self.copies = _block_like(like)
        self._scratch: tuple[torch.Tensor, list[torch.Tensor]] | None = None

    def take(self, tensors: list[torch.Tensor]) -> None:
        foreach_copy(self.copies, tensors)

    def restore_where(self, condition: torch.Tensor, tensors: list[torch.Tensor]) -> None:
        """Restores them only if the condition, a tensor on their device, is true. It causes no sync."""
        block, views = self._scratch = self._scratch or _block_like(tensors)
        foreach_copy(views, tensors)
        torch.where(condition, self._block, block, out=block)
        foreach_copy(tensors, views)


def _block_like(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    sizes = [tensor.numel() for tensor in tensors]
    block = tensors[0].new_empty(sum(sizes))
    return block, [part.view(tensor.shape) for part, tensor in zip(block.split(sizes), tensors, strict=True)]
