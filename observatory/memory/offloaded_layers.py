"""Offloads the activations of the first layers as soon as each has run, but only as many as the step is short of."""

import functools
import statistics
import weakref
from typing import Any

import torch

from observatory.compat.dispatch import unintercepted
from observatory.compat.torch import MODULE_CALL, is_in_backward, pytree
from observatory.core.patching import Call, Patches
from observatory.memory.plugin import MemoryPlugin
from observatory.memory.remedies.checkpointing import layers_of
from observatory.memory.remedies.remedy import Remedy
from observatory.memory.remedies.saved_activations import Block
from observatory.memory.rescues import Rescues

_MOST_SIZES = 16  # of batches, whose needs are kept


class OffloadedLayers(Remedy):
    """Operator retry stays on beside it, and makes up for what it has got wrong."""

    switch = "offload-activations"
    label = "activations on the host"
    exact = True

    def __init__(self, plugin: MemoryPlugin, rescues: Rescues) -> None:
        super().__init__(plugin.gauges)
        self._plugin, self._rescues, self._activations = plugin, rescues, rescues.activations
        self.layers = layers_of(plugin.loop.model)
        self.needs: dict[int, int] = {}  # what a step adds to the memory in use, by the elements of its batch
        self._room = self._most_on_host = 0
        self._lesson: tuple[int, int, int] | None = None  # of the last step: its size, what it offloaded, the old need
        self._growths: list[int] = []  # of each layer's call in this step
        self._last: list[weakref.ref[Block]] = []  # offloaded after the layer before

    @property
    def is_needed(self) -> bool:
        return bool(self.needs)

    @property
    def is_idle(self) -> bool:
        """Whether the largest batch so far would fit now."""
        return max(self.needs.values(), default=0) <= self._room

    @property
    def shortfall(self) -> int:
        """Of the batch under way. A smaller one than has failed is taken to need less in proportion."""
        elements = self._rescues.elements
        needs = (need * elements // size if elements < size else need for size, need in self.needs.items())
        return max(max(needs, default=0) - self._room, 0)

    @property
    def bytes_per_layer(self) -> int:
        return statistics.median_low(self._growths) if self._growths else 0

    def learn(self, offloaded: int, room: int) -> None:
        """From a step that began with that room."""
        size = self._rescues.elements
        self._lesson = size, offloaded, self.needs.get(size, 0)
        self.needs[size] = max(self.needs.get(size, 0), offloaded + room)
        self.needs = dict(sorted(self.needs.items())[-_MOST_SIZES:])

    def relearn(self, room: int) -> None:
        """With the room of the step after. What has gone since may have been the cause, and must not count twice."""
        if self._lesson and self._lesson[0] in self.needs:
            size, offloaded, before = self._lesson
            self.needs[size] = max(before, min(self.needs[size], offloaded + room))

    def start_step(self, room: int, patches: Patches) -> None:
        self._room, self._growths, self._most_on_host, self._lesson = room, [], 0, None
        for layer in () if self.is_idle else self.layers:
            patches.hook(layer, MODULE_CALL, self._call_layer)
        patches.on_undo(self._last.clear)

    def end_step(self, after_errors: int) -> None:
        self.seconds = self._activations.seconds
        self.saved_bytes = max(self._most_on_host, after_errors) or self.saved_bytes

    def _call_layer(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._rescues.is_on and torch.is_grad_enabled()) or is_in_backward():
            return call(*args, **kwargs)
        before = self.gauges.used()
        output = call(*args, **kwargs)
        self._growths.append(self.gauges.used() - before)
        self._plugin.guarded(self._after_layer, output)
        return output

    def _after_layer(self, output: object) -> None:
        activations = self._activations
        activations.settle()
        leaves = pytree.tree_leaves(output)
        ends = [leaf.grad_fn for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.grad_fn]
        if ends and self._last:  # they come back while this layer's backward pass runs
            ends[0].register_prehook(functools.partial(self._prefetch, list(self._last)))
        self._last.clear()
        if (missing := self.shortfall - activations.host_bytes) > 0:
            with unintercepted():
                activations.take_over(ends)
                self._last += map(weakref.ref, activations.offload(missing, ahead=True))
            self._most_on_host = max(self._most_on_host, activations.host_bytes)

    def _prefetch(self, references: list[weakref.ref[Block]], gradients: object) -> None:
        blocks = [block for reference in reversed(references) if (block := reference())]
        # Twice, since the layer that is about to run needs working memory too.
        if self._plugin.is_on and self.gauges.room() >= 2 * sum(block.nbytes for block in blocks):
            self._plugin.guarded(self._activations.prefetch, blocks)
