"""Copies of many small tensors in one block, so that a few kernels take or restore them all."""

import torch


class FlatBuffer:
    """For tensors of one dtype on one device."""

    def __init__(self, like: list[torch.Tensor]) -> None:
        self._block, self.copies = _block_like(like)
        self._scratch: tuple[torch.Tensor, list[torch.Tensor]] | None = None

    def take(self, tensors: list[torch.Tensor]) -> None:
        torch._foreach_copy_(self.copies, tensors)

    def restore_where(self, condition: torch.Tensor, tensors: list[torch.Tensor]) -> None:
        block, views = self._scratch = self._scratch or _block_like(tensors)
        torch._foreach_copy_(views, tensors)
        torch.where(condition, self._block, block, out=block)
        torch._foreach_copy_(tensors, views)


def _block_like(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    sizes = [tensor.numel() for tensor in tensors]
    block = tensors[0].new_empty(sum(sizes))
    return block, [part.view(tensor.shape) for part, tensor in zip(block.split(sizes), tensors, strict=True)]
