"""Copies weights to the device, and prefetches the next one on a side stream."""

from time import perf_counter

import torch
from torch import nn

from observatory.compat.dispatch import unintercepted
from observatory.compat.torch import without_subclass_overrides
from observatory.core.oom import is_oom
from observatory.memory.remedies.inference_mode import outside_inference_mode
from observatory.probes import traffic
from observatory.probes.streams import side_stream

VIA = "weights"


class Uploads:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds = 0.0
        self._side = side_stream(device)
        # The order of the last micro-batch predicts this one's.
        self._expected: list[nn.Parameter] = []
        self._seen: list[nn.Parameter] | None = None
        self._prefetched: tuple[nn.Parameter, torch.Tensor] | None = None
        self._in_flight = False
        self._exposed: set[int] = set()

    def begin_micro_batch(self) -> None:
        self._seen = []

    def end_micro_batch(self) -> None:
        """Nothing is prefetched for the next one, since the optimizer may change the weights before it."""
        self.cancel_prefetch()
        self._expected, self._seen = self._seen or [], None

    def cancel_prefetch(self) -> None:
        """Before the host writes to a weight. An upload reads its pinned source only when the device gets to it."""
        self._take_prefetched()
        if self._side and self._in_flight:
            self._in_flight = False
            self._side.synchronize()

    def expose(self, weight: nn.Parameter) -> None:
        """Never prefetches this weight again: other code has its `.data`, and may write to that unseen."""
        self._exposed.add(id(weight))

    def upload(self, weight: nn.Parameter) -> torch.Tensor:
        start = perf_counter()
        with without_subclass_overrides(), outside_inference_mode():
            fetched, copy = self._take_prefetched() or (None, None)
            if fetched is not weight or copy is None:
                del copy
                copy = weight.detach().to(self.device)
            if self._seen is not None:
                self._seen.append(weight)
                self._prefetch(weight, len(self._seen))
        self._note("onload", copy.nbytes, start)
        return copy

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        start, copy = perf_counter(), tensor.cpu()
        self._note("offload", copy.numel() * copy.itemsize, start)
        return copy

    def _note(self, direction: str, moved: int, start: float) -> None:
        seconds = perf_counter() - start
        self.seconds += seconds
        traffic.note(VIA, direction, moved, seconds)

    def _prefetch(self, weight: nn.Parameter, index: int) -> None:
        if self._side is None or index >= len(self._expected) or self._expected[index - 1] is not weight:
            return
        if id(self._expected[index]) in self._exposed:
            return
        source = self._expected[index].detach()
        try:
            with unintercepted():  # not worth making room for
                copy = torch.empty_like(source, device=self.device)
        except Exception as error:
            if not is_oom(error):
                raise
            return
        # The block is the computing stream's, whose earlier kernels may still be using it.
        self._side.wait_stream(torch.accelerator.current_stream(self.device))
        self._in_flight = True
        with self._side:
            copy.copy_(source, non_blocking=True)
        self._prefetched = self._expected[index], copy

    def _take_prefetched(self) -> tuple[nn.Parameter, torch.Tensor] | None:
        prefetched, self._prefetched = self._prefetched, None
        if prefetched and self._side:
            torch.accelerator.current_stream(self.device).wait_stream(self._side)
        return prefetched
