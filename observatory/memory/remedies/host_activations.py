"""Offloads the activations that autograd saves for the backward pass to the host."""

import contextlib
from collections.abc import Iterator
from time import perf_counter
from typing import NamedTuple

import torch
from torch import nn

from observatory.memory.failure import Failure
from observatory.memory.gauges import Gauges
from observatory.memory.remedies.remedy import ALREADY_ON, HOST_IS_FULL, Remedy
from observatory.probes import traffic

_SMALLEST = 1024  # bytes


class _Offloaded(NamedTuple):
    span: torch.Tensor
    device: torch.device
    shape: torch.Size
    strides: tuple[int, ...]


class HostActivations(Remedy):
    switch = "offload-activations"
    label = "activations on the host"
    exact = True

    def __init__(self, gauges: Gauges, model: nn.Module) -> None:
        super().__init__(gauges)
        self._model = model
        self._engaged = False

    def obstacle(self, failure: Failure) -> str | None:
        if self._engaged:
            return ALREADY_ON
        if failure.on_host or failure.memory is None:
            return HOST_IS_FULL
        return self.lacks_host_room(2 * max(failure.memory.allocated - self.gauges.used(), 0))

    def engage(self) -> None:
        self._engaged = True

    def lift(self) -> None:
        self._engaged = False

    @contextlib.contextmanager
    def micro_batch(self) -> Iterator[None]:
        # A weight stays on the device anyway, so a copy of it would only cost.
        self._resident = {
            _address(weight) for weight in self._model.parameters() if _is_plain(weight) and not weight.is_cpu
        }
        self._budget, self.saved_bytes = 0.8 * self.gauges.host_room(), 0
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            yield

    def _pack(self, tensor: torch.Tensor) -> torch.Tensor | _Offloaded:
        if not _is_plain(tensor) or tensor.is_cpu or tensor.nbytes < _SMALLEST or _address(tensor) in self._resident:
            return tensor.detach()
        # All that a view spans, with its strides: another layout could select a kernel that rounds differently.
        length = 1 + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if self.saved_bytes + length * tensor.itemsize > self._budget:
            return tensor.detach()
        start = perf_counter()
        span = tensor.detach().as_strided((length,), (1,)).cpu()
        self.saved_bytes += span.nbytes
        self._note("offload", span, start)
        return _Offloaded(span, tensor.device, tensor.shape, tensor.stride())

    def _unpack(self, packed: torch.Tensor | _Offloaded) -> torch.Tensor:
        if isinstance(packed, torch.Tensor):
            return packed
        start = perf_counter()
        tensor = packed.span.to(packed.device).as_strided(packed.shape, packed.strides)
        self._note("onload", packed.span, start)
        return tensor

    def _note(self, direction: str, span: torch.Tensor, start: float) -> None:
        seconds = perf_counter() - start
        self.seconds += seconds
        traffic.note("activations", direction, span.nbytes, seconds)


def _is_plain(tensor: torch.Tensor) -> bool:
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    return dense and type(tensor) in (torch.Tensor, nn.Parameter)


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
