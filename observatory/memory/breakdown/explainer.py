"""Answers "what holds my memory?" for one loop. `plugin.py` shows its use."""

import threading
from collections.abc import Callable

import torch

from observatory.compat.graph_nodes import newest_sequence_number
from observatory.compat.torch import without_subclass_overrides
from observatory.core.oom import is_host_oom, requested_bytes
from observatory.memory.breakdown import advice
from observatory.memory.breakdown.advice import Advice, Options
from observatory.memory.breakdown.census import Census
from observatory.memory.breakdown.demand import Demand, Seen
from observatory.memory.breakdown.frames import Stack, read_stack, running_module
from observatory.memory.breakdown.layout import Layout, is_checkpointed
from observatory.memory.failure import Breakdown, Failure
from observatory.memory.plugin import MemoryPlugin

_MOST_NOTED = 1 << 17  # nodes
_HOST = torch.device("cpu")


class Explainer:
    def __init__(self, plugin: MemoryPlugin, watch_step: Callable[[], None]) -> None:
        self._plugin, self._loop, self._watch_step = plugin, plugin.loop, watch_step
        self._thread = threading.get_ident()
        self._layout: Layout | None = None
        self._seen_in: dict[int, str] = {}  # the modules of autograd's nodes, by their numbers
        self._seen, self._is_checkpointed = Seen(), False
        self._unexplained = 0  # between steps
        self._between_steps: int | None = None

    def measure(self, error: BaseException | None) -> Breakdown | None:
        """Before the error's frames are cleared, or without an error for this moment. None after a fault of ours."""
        return self._plugin.guarded(self._measure, error) if self._plugin.is_on else None

    def note_operator(self) -> None:
        """Notes the module in which the newest node of the graph was made."""
        if (number := newest_sequence_number()) not in self._seen_in and self._layout:
            if len(self._seen_in) >= _MOST_NOTED:
                self._seen_in.clear()
            self._seen_in[number] = running_module(self._layout.names) or ""

    def advise(self, failure: Failure) -> Advice:
        """Best asked once the step has ended, when all of it has been seen."""
        capacity = None if failure.on_host or not failure.memory else failure.memory.capacity
        is_of_a_step = capacity and failure.breakdown and failure.phase != "evaluate" and not failure.is_fragmentation
        found = self._plugin.guarded(self._advise, capacity) if is_of_a_step and self._plugin.is_on else None
        return found or Advice(self._plugin.advice_for(failure))

    # For the plugin.

    def follow_model(self) -> None:
        """Between steps, when no remedy has changed it."""
        self._layout, self._is_checkpointed = Layout(self._loop.model), is_checkpointed(self._loop.model)

    def start_step(self, allocated: int | None) -> None:
        self._thread, self._between_steps = threading.get_ident(), allocated
        self._seen_in.clear()

    def see_forward_pass(self, loss: torch.Tensor) -> None:
        self._take_census(Stack(tensors=[loss]), self._loop.device, is_whole=True)

    def _measure(self, error: BaseException | None) -> Breakdown:
        layout = self._layout = Layout(self._loop.model)
        allocator = self._plugin.run.allocator
        memory, requested = self._plugin.gauges.read(), 0
        if error is not None:
            memory = allocator.read_at(error) if allocator and not is_host_oom(error) else None
            requested = requested_bytes(error) or 0
        stack = read_stack(error, layout.names, self._thread)
        census = self._take_census(stack, self._loop.device if memory else _HOST)
        parts, outgrows = census.parts, False
        is_forward = stack.modules or census.saved.total()  # a graph is alive in the script's own loss too
        phase = "backward" if stack.in_backward else "forward" if is_forward else None
        if memory:
            resting = parts["weights"] + parts["optimizer_state"]
            parts["other"] = max(memory.allocated - sum(parts.values()), 0)
            self._unexplained = min(max((self._between_steps or 0) - resting, 0), parts["other"])
            if phase:
                working = (parts["other"] - self._unexplained + requested) * self._scale(stack)
                self._seen.working = max(self._seen.working, working)
            if memory.capacity and phase:
                demand = self._demand(memory.capacity)
                outgrows = demand.is_guess or demand.peak() > memory.capacity
        self._watch_step()
        layers = {name or layout.title: amount for name, amount in census.layers.items() if amount}
        return Breakdown(layout.title if census.module == "" else census.module, phase, parts, layers, outgrows)

    def _take_census(self, stack: Stack, device: torch.device, is_whole: bool = False) -> Census:
        with without_subclass_overrides():  # looking at a lazy tensor would form it
            census = Census(self._loop, self._current_layout(), stack, self._seen_in, device)
        if self._seen.step != self._loop.steps.number:
            self._seen = Seen(self._loop.steps.number, self._is_checkpointed)
        seen, scale = self._seen, self._scale(stack)
        seen.layers |= {name: scale * amount for name, amount in census.saved.items()}
        seen.logit_count = max(seen.logit_count, scale * census.logit_count)
        seen.casts_weights |= census.casts_weights
        if is_checkpointed(self._loop.model) != self._is_checkpointed:  # a remedy hides what the layers keep
            return census
        layout, under_way = self._current_layout(), self._current_layout().layer_of(census.module or "")
        seen.complete |= {name for name in census.saved if layout.is_in_layer(name) and name != under_way}
        seen.is_whole |= is_whole or census.is_past_layers
        return census

    def _scale(self, stack: Stack) -> int:
        """The parts into which a remedy has split the micro-batch."""
        rows = next((len(tensor) for tensor in stack.inputs.values() if tensor.dim()), 0)
        self._seen.rows = self._seen.rows or rows
        return max(self._seen.rows // rows, 1) if rows else 1

    def _current_layout(self) -> Layout:
        return self._layout or Layout(self._loop.model)

    def _demand(self, capacity: int) -> Demand:
        return Demand.of(self._loop, self._current_layout(), self._seen, self._unexplained, capacity)

    def _advise(self, capacity: int) -> Advice:
        demand, of_trainer = self._demand(capacity), self._plugin.find(Options)
        options = of_trainer or self._own_options()
        if (change := advice.smallest_change(demand, capacity, options)) is None:
            return advice.when_nothing_fits(demand, capacity, options.rows)
        return advice.as_arguments(change, options) if of_trainer else advice.in_words(change, self._loop.smaller_batch)

    def _own_options(self) -> Options:
        loader = self._loop.train_loader
        sizes = (getattr(each, "batch_size", None) for each in (loader, getattr(loader, "batch_sampler", None)))
        return Options(
            rows=next(filter(None, sizes), self._seen.rows or 1),
            checkpointing=None if self._is_checkpointed else {},
            fused={} if "fused" in getattr(self._loop.torch_optimizer, "defaults", ()) else None,
            adafactor={},
        )
