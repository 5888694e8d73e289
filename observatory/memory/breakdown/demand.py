"""What a whole step would need without any remedy, from the part of it that was seen."""

from collections import Counter
from dataclasses import dataclass, field, replace

import torch

from observatory.compat.torch import has_foreach_kernels
from observatory.engine.loop import TrainingLoop, optimized_parameters
from observatory.memory.breakdown.layout import Layout
from observatory.memory.remedies.optimizer_state import tensors_of
from observatory.probes.shards import local_part

# The backward pass of a cross-entropy holds the log-softmax and two gradients, all in float32.
# A script or an older transformers holds one more copy.
_BYTES_A_LOGIT = 16
_INPUT_SHARE = 1 / 8  # of a layer's activations, which checkpointing keeps. A transformer's layer keeps less.
_RECOMPUTING = 1.5  # times the room, for a layer that is recomputed. The graph does not show what that takes.
_UNSEEN = 2  # times the largest layer, for one of another kind, such as a decoder's after an encoder's
_STATE_COPIES = {"Adafactor": 0, "Adagrad": 1, "RMSprop": 1, "Lion": 1, "Muon": 1}  # of each weight. Adam has two.
_TEMPORARIES = 3  # of the largest weight, in an update that takes one weight at a time


@dataclass
class Seen:
    """The most that any look at one step has shown."""

    step: int | None = None
    is_checkpointed: bool = False  # by the script
    casts_weights: bool = False
    layers: Counter[str] = field(default_factory=Counter)
    complete: set[str] = field(default_factory=set)  # the layers that were seen with all that they keep
    logit_count: int = 0
    working: int = 0  # temporaries, with the allocation that failed
    rows: int = 0  # of the first look. A later one may be at a part of the batch.
    is_whole: bool = False  # whether a forward pass was seen to its end


@dataclass(frozen=True)
class Demand:
    resting: int  # the weights, and whatever else stays between steps but for the optimizer's state
    gradients: int
    state: int
    scratch: int  # of the update
    largest_weight: int
    casts: int  # autocast's copies of the weights
    activations: int
    largest_layer: int
    in_layers: int  # of the activations
    working: int
    logit_count: int
    is_guess: bool  # no layer was seen to its end, so the rest may need any amount

    @classmethod
    def of(cls, loop: TrainingLoop, layout: Layout, seen: Seen, unexplained: int, capacity: int) -> "Demand":
        def sizes(tensors: list[torch.Tensor]) -> list[int]:
            parts = (local_part(tensor) for tensor in tensors)  # what a remedy has offloaded would be on the device
            return [t.numel() * t.itemsize for t in parts if is_all_here or t.device.type == loop.device.type]

        is_all_here, optimizer = not (loop.strategy.is_sharded or loop.is_model_parallel), loop.torch_optimizer
        weights = list(loop.model.parameters())
        trained = sizes([weight for weight in optimized_parameters(loop) or weights if weight.requires_grad])
        state = sum(sizes(list(tensors_of(optimizer)))) if hasattr(optimizer, "state") else 0
        has_state = bool(loop.steps.has_started and loop.steps.tracker.updates)
        layers, casts_weights = _all_layers(layout, seen), loop.uses_autocast or seen.casts_weights
        in_layers = [amount for name, amount in layers.items() if layout.is_in_layer(name)]
        demand = cls(
            resting=sum(sizes([*weights, *loop.model.buffers()])) + unexplained,
            gradients=0 if loop.updates_in_backward else sum(trained),
            state=state if has_state else max(state, _state_copies(optimizer) * sum(trained)),
            scratch=_scratch(optimizer, trained, loop.device),
            largest_weight=max(trained, default=0),
            casts=sum(sizes([w for w in weights if w.dtype == torch.float32])) // 2 if casts_weights else 0,
            activations=layers.total(),
            largest_layer=max(in_layers, default=0),
            in_layers=sum(in_layers),
            working=seen.working,
            logit_count=seen.logit_count,
            is_guess=bool(layout.alike_layers) and not (seen.is_whole or seen.complete),
        )
        if not seen.is_checkpointed:
            return demand
        return replace(demand, working=max(demand.working, round(_RECOMPUTING * (capacity - demand.fixed))))

    @property
    def fixed(self) -> int:
        """What no batch size changes. Under gradient accumulation all gradients are there in the forward pass too."""
        return self.resting + self.gradients + self.state

    def peak(self, parts: int = 1, margin: float = 1.0) -> int:
        """With the micro-batch divided into that many parts. `margin` scales all that comes and goes."""
        rows = self.activations + max(self.largest_layer, self.working, _BYTES_A_LOGIT * self.logit_count)
        passes = rows / parts + self.casts + self.largest_weight
        return self.fixed + round(margin * max(passes, self.scratch))

    def with_checkpointing(self) -> "Demand":
        kept = self.activations - round(self.in_layers * (1 - _INPUT_SHARE))
        return replace(self, activations=kept, working=self.largest_layer + max(self.largest_layer, self.working))

    def with_fused_update(self) -> "Demand":
        return replace(self, scratch=0)

    def with_adafactor(self) -> "Demand":
        return replace(self, state=0, scratch=_TEMPORARIES * self.largest_weight)


def _all_layers(layout: Layout, seen: Seen) -> Counter[str]:
    """A layer that had not run yet, had been freed, or was recomputed keeps as much as the largest of its kind."""
    layers = seen.layers.copy()
    largest = max((layers[name] for name in seen.complete), default=0) or max(layers.values(), default=0)
    for names in layout.alike_layers:
        is_known = seen.is_whole or not seen.complete.isdisjoint(names)
        amount = max(0 if is_known else _UNSEEN * largest, *(layers[name] for name in names))
        layers |= dict.fromkeys(names, amount)
    return layers


def _state_copies(optimizer: object) -> int:
    if isinstance(optimizer, torch.optim.SGD):
        return any(group["momentum"] for group in optimizer.param_groups)
    return _STATE_COPIES.get(type(optimizer).__name__, 2) if hasattr(optimizer, "state") else 0


def _scratch(optimizer: object, trained: list[int], device: torch.device) -> int:
    options = getattr(optimizer, "defaults", {})
    if options.get("fused") or isinstance(optimizer, torch.optim.SGD):
        return 0
    foreach = options.get("foreach", False)
    all_at_once = has_foreach_kernels(device) if foreach is None else foreach
    return sum(trained) if all_at_once else _TEMPORARIES * max(trained, default=0)
