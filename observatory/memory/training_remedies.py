"""The remedies of a training run: which there are, in which order, and which comes next."""

import functools
from collections.abc import Callable
from typing import Any

from observatory.compat.torch import is_compiled
from observatory.engine.loop import TrainingLoop
from observatory.memory.failure import Failure
from observatory.memory.plugin import MemoryPlugin
from observatory.memory.remedies.checkpointing import Checkpointing
from observatory.memory.remedies.fused_loss import FusedLoss
from observatory.memory.remedies.host_activations import HostActivations
from observatory.memory.remedies.paged_optimizer import PagedOptimizer, is_paged_out
from observatory.memory.remedies.remedy import Remedy
from observatory.memory.remedies.sliced_loss import SlicedLoss
from observatory.memory.remedies.stack import RemedyStack
from observatory.memory.remedies.streamed_weights import StreamedWeights
from observatory.memory.split import Split


class TrainingRemedies:
    def __init__(self, plugin: MemoryPlugin, newest_batch: Callable[[], Any]) -> None:
        self._loop, self._gauges = loop, gauges = plugin.loop, plugin.gauges
        self.paging = PagedOptimizer(gauges, loop.torch_optimizer, loop.device)
        obstacle = functools.partial(_streaming_obstacle, loop, self.paging)  # no method: a cycle would hold the model
        self.streaming = StreamedWeights(gauges, loop.model, loop.device, obstacle)
        self.split = Split(gauges, loop, newest_batch)
        self.checkpointing = Checkpointing(gauges, loop.model, plugin.steps.buffers)
        # On a device the sliced loss declines where the logits are small. On the host that is not known.
        first: list[Remedy | None] = [plugin.find(SlicedLoss), self.checkpointing]
        offered: list[Remedy | None] = [
            *(first if gauges.allocator else reversed(first)),
            HostActivations(gauges, loop.model),
            self.paging,
            self.streaming,
            plugin.find(FusedLoss),  # the first that is inexact. It keeps the dropout masks, as a split does not.
            self.split,
        ]
        in_order = [each for each in offered if each]
        barred = {each.switch: "the settings forbid it" for each in in_order if not plugin.settings.allows(each.switch)}
        if is_compiled(loop.wrapped_model):
            barred |= {
                each.switch: "it is not used under torch.compile" for each in in_order if each is not self.paging
            }
        self.stack = RemedyStack([each for each in in_order if each.switch not in barred])
        self.stack.obstacles |= barred
        self.is_disturbed = False  # whether the step under way has had an error or a new remedy
        self.is_wary = True  # in the first step, in a disturbed one, and while a remedy is on
        self._adopt_earlier()

    def _adopt_earlier(self) -> None:
        """Those that were on before the first step. They are lifted only once there is room for all of it."""
        streams = self.streaming.streamer is not None
        whole = Failure("optimizer", False, 4 * self.streaming.resting_bytes() if streams else None, None)
        if is_paged_out(self._loop.torch_optimizer) or (streams and self.paging.is_possible):
            self._apply(self.paging, whole)
        if streams:
            self._apply(self.streaming, whole)

    @property
    def may_page(self) -> bool:
        return self.paging in self.stack.remedies and self.paging.is_possible

    def follow_optimizer(self, optimizer: Any) -> None:
        self.paging.follow(optimizer)
        if self.paging.engaged and not self.paging.is_possible:
            self.stack.release(self.paging)
        elif is_paged_out(optimizer) and not self.paging.engaged:  # one that was paged when the script put it aside
            self._apply(self.paging, Failure("optimizer", False, None, None))

    def apply_next(self, failure: Failure) -> Remedy | None:
        """Where weights and gradients alone are too much, the remedies for activations would only cost time."""
        capacity = None if failure.on_host or not failure.memory else failure.memory.capacity
        if capacity and self._loop.weights_and_gradients() > capacity:
            for remedy in (self.paging, self.streaming):
                if remedy in self.stack.remedies and not remedy.obstacle(failure):
                    self.stack.engage(remedy, self._gauges.room(), failure)
                    return remedy
        return self.stack.engage_next(failure, self._gauges.room())

    def prevent(self, failure: Failure) -> Remedy | None:
        """Applies an exact remedy, which needs no batch to decide on, outside a micro-batch."""
        if self.streaming.make_room(failure):
            return self.streaming
        for remedy in self.stack.remedies:
            if remedy.exact and failure.phase in remedy.helps_in and not remedy.obstacle(failure):
                self._apply(remedy, failure)
                return remedy
        return None

    def recompute(self, layers: int, failure: Failure) -> None:
        self.checkpointing.next_limit = layers
        self._apply(self.checkpointing, failure)

    def disturb(self) -> None:
        self.is_disturbed = self.is_wary = True
        self._loop.steps.sample_closely()

    def _apply(self, remedy: Remedy, failure: Failure) -> None:
        self.stack.engage(remedy, self._gauges.room(), failure)
        self.disturb()


def _streaming_obstacle(loop: TrainingLoop, paging: PagedOptimizer) -> str | None:
    if not loop.strategy.is_alone:
        return "on several ranks it can only be chosen before the run begins"
    if not paging.engaged:
        return "the optimizer's state is not on the host, so that its step would not be paged"
    return loop.streaming_obstacle()
