"""Some elements of one 16-bit weight, with how far they have moved and how much gradient they got. Nothing syncs."""

from typing import NamedTuple

import torch

from observatory.probes.shards import local_part

_ELEMENTS = 512
_STRIDE = 1_000_003  # a prime, so that the sample falls on no one column
_LEAST_MOVES = 30


class Totals(NamedTuple):
    gradient: float
    lost_gradient: float  # of the elements that never changed
    due_path: float  # how far the large elements would have moved, had they moved as the small ones did
    due_moves: float  # that distance, in units of their precision
    path: float  # how far they did move

    @property
    def rules_out_stochastic_rounding(self) -> bool:
        """With that a large weight moves less often than a small one, but on average as far."""
        return self.due_moves >= _LEAST_MOVES and self.path < self.due_path / 4


def is_coarse(weight: torch.Tensor) -> bool:
    if weight.dtype not in (torch.bfloat16, torch.float16) or torch.nn.parameter.is_lazy(weight):
        return False
    return weight.layout == torch.strided and not weight.is_meta and local_part(weight).numel() > 0


class WeightSample:
    def __init__(self, weight: torch.Tensor, size: float) -> None:
        """`size` is the number of elements that it stands for."""
        self._weight, self.size = weight, size
        self._path: torch.Tensor | float = 0.0
        self._gradient: torch.Tensor | float = 0.0
        self._before = self._of(weight)

    def before_update(self) -> None:
        self._before = self._of(self._weight)
        if (gradient := self._weight.grad) is not None and not gradient.is_sparse:
            self._gradient = self._gradient + self._of(gradient).abs().to(self._before.device)

    def after_update(self) -> None:
        self._path = self._path + (self._of(self._weight).to(self._before.device) - self._before).abs()

    def share_too_large_for(self, update: float) -> float:
        """This one syncs."""
        return (self._precision() / 2 > update).float().mean().item()

    def totals(self) -> torch.Tensor:
        """The fields of `Totals`. A NaN gradient, whose update was skipped, makes the first two NaN."""
        size = self._before.abs()
        path, gradient = self._path + 0 * size, self._gradient + 0 * size
        small, large = (gradient > 0) & (size < size.mean() / 8), (gradient > 0) & (size > size.mean())
        due = (path * small).sum() / small.sum().clamp(min=1) * large
        gradient = gradient * (self.size / len(size))
        parts = gradient, gradient * (path == 0), due, due / self._precision(), path * large
        return torch.stack(parts).sum(1)

    def _precision(self) -> torch.Tensor:
        """The distance from each element to the next value that its type has."""
        kind = torch.finfo(self._weight.dtype)
        return self._before.abs().clamp(min=kind.tiny).log2().floor().exp2() * kind.eps

    @staticmethod
    def _of(tensor: torch.Tensor) -> torch.Tensor:
        local = local_part(tensor).detach()
        places = torch.arange(min(local.numel(), _ELEMENTS), device=local.device) * _STRIDE % local.numel()
        return local.take(places).float()
