"""Whether a tensor holds NaN or infinity, without another tensor of its size."""

import torch


def has_extremes(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    return (
        is_dense and (tensor.is_floating_point() or tensor.is_complex()) and tensor.itemsize > 1 and tensor.numel() > 0
    )


def extremes(tensor: torch.Tensor) -> tuple[bool, bool]:
    """Whether it holds a NaN, and whether an infinity."""
    real = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
    ends = torch.stack(torch.aminmax(real)).cpu()
    return bool(ends.isnan().any()), bool(ends.isinf().any())


def is_finite(tensor: torch.Tensor) -> bool:
    return not (has_extremes(tensor) and any(extremes(tensor)))
