"""Offloads all weights, then keeps as many resident on the device as fit. The others are streamed."""

import contextlib
from collections.abc import Callable

import torch
from torch import nn

from observatory.core.oom import is_oom
from observatory.memory.failure import Failure
from observatory.memory.gauges import Gauges
from observatory.memory.remedies.remedy import ALREADY_ON, HOST_IS_FULL, Remedy
from observatory.memory.remedies.streaming import Streamer

SWITCH = "offload-weights"
STREAMED = "The weights stay on the host and are streamed through the device, which keeps as many as fit."
_ANY_PHASE = ("data", "forward", "backward", "clipping", "optimizer")
_FILL = 0.85  # of the capacity; the rest is for kernels' scratch and for fragmentation
_PAGE_COPIES = 6  # a weight, its gradient, two states and scratch


class StreamedWeights(Remedy):
    switch = SWITCH
    label = "weights streamed from the host"
    exact = True
    helps_in = _ANY_PHASE

    def __init__(
        self, gauges: Gauges, model: nn.Module, device: torch.device, barred: Callable[[], str | None]
    ) -> None:
        """`barred` tells why the loop cannot train with offloaded weights, if it cannot."""
        super().__init__(gauges)
        self._model, self._device, self._barred = model, device, barred
        self.streamer = Streamer.of(model)
        self._ceiling: float = float("inf")  # of resident bytes, after too many have been tried
        self._capacity_then = 0
        self._transient = 0  # the most that a step has needed beside weights and gradients

    def obstacle(self, failure: Failure) -> str | None:
        if self.streamer:
            return ALREADY_ON
        if failure.on_host or failure.memory is None:
            return HOST_IS_FULL
        return self.lacks_host_room(sum(map(_cost, self._model.parameters())), margin=1.2) or self._barred()

    def engage(self) -> None:
        self.streamer = self.streamer or Streamer(self._model, self._device)
        self.streamer.hold()
        if self.gauges.host_room() > 4 * self.resting_bytes():  # the pinned allocator rounds up to powers of two
            self.streamer.pin()

    def lift(self) -> None:
        assert self.streamer
        self.streamer.onload(self.streamer.weights)
        self.streamer.release()
        self.streamer = None

    def resting_bytes(self) -> int:
        return sum(weight.nbytes for weight in self._model.parameters() if weight.is_cpu)

    def resident(self) -> list[nn.Parameter]:
        return [weight for weight in self._model.parameters() if not weight.is_cpu] if self.streamer else []

    def micro_batch(self) -> contextlib.AbstractContextManager[object]:
        assert self.streamer
        return self.streamer.computing()

    def settle(self, capacity: int, optimizer_page: int) -> None:
        """After a step without an error: fills the room that it left. Trained weights save the most traffic."""
        streamer, weights = self.streamer, list(self._model.parameters())
        if streamer is None:
            return
        self.seconds, self.saved_bytes = streamer.uploads.seconds, sum(_cost(w) for w in weights if w.is_cpu)
        if capacity > 1.1 * self._capacity_then:
            self._ceiling = float("inf")
        held = sum(map(_cost, self.resident()))
        used, gradients = self.gauges.used(), sum(w.nbytes for w in self.resident() if w.requires_grad)
        self._transient = max(
            self._transient, streamer.most_allocated - used - gradients, _PAGE_COPIES * optimizer_page
        )
        room = min(_FILL * capacity - used - gradients - self._transient, self._ceiling - held)
        streamer.most_allocated = 0
        try:
            for weight in sorted((w for w in weights if w.is_cpu), key=lambda w: (not w.requires_grad, w.nbytes)):
                cost = _cost(weight) + 2 * weight.numel() * streamer.met_autocast  # its 16-bit copy is kept too
                if cost <= room:
                    streamer.onload([weight])
                    room -= cost
        except Exception as error:
            if not is_oom(error):
                raise

    def make_room(self, failure: Failure) -> bool:
        """Offloads at least a third of the resident weights, for good. Returns whether there were any."""
        resident = sorted(self.resident(), key=lambda weight: (weight.requires_grad, -weight.nbytes))
        if not (resident and self.streamer) or failure.on_host:
            return False
        held = sum(map(_cost, resident))
        self._ceiling = min(held * 2 / 3, held - 2 * (failure.requested or 0))
        self._capacity_then = (failure.memory and failure.memory.capacity) or 0
        for weight in resident:
            if held > self._ceiling:
                self.streamer.offload([weight])
                held -= _cost(weight)
        return True


def _cost(weight: nn.Parameter) -> int:
    """With its gradient."""
    return weight.nbytes * (1 + weight.requires_grad)
