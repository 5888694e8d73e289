"""Whether a model fits, what stands in the way of streaming it, and how to say so."""

from typing import Any

import torch
from torch import nn

from observatory.compat.torch import empty_cache, is_compiled
from observatory.core.findings import Finding, finding
from observatory.core.settings import Settings
from observatory.core.text import size
from observatory.integrations.transformers import facts
from observatory.memory.remedies.streamed_weights import SWITCH
from observatory.memory.remedies.streaming import Streamer
from observatory.probes import census
from observatory.probes.allocator import AllocatorProbe
from observatory.probes.census import is_offloaded
from observatory.runtime import ambient

__all__ = ["SWITCH", "is_offloaded"]

_STATES = {"sgd": 0.0, "adafactor": 0.0, "adagrad": 1.0, "rmsprop": 1.0, "lion": 1.0}
_FILL = 0.9


def states_per_weight(trainer: Any) -> float | None:
    """The optimizer's state, in sizes of the trained weights. None for an optimizer that we do not know."""
    optimizer = getattr(trainer, "optimizer", None)
    optimizer = getattr(optimizer, "optimizer", optimizer)
    if optimizer and not type(optimizer).__module__.startswith(("torch.optim.", "transformers.")):
        return None  # bitsandbytes and GaLore have an AdamW too, with less state
    name = type(optimizer).__name__.lower() if optimizer else facts.optimizer_name(trainer.args)
    if optimizer is not None and name in ("sgd", "rmsprop") and optimizer.defaults.get("momentum"):
        return _STATES[name] + 1
    return 2.0 if name in ("adam", "adamw", "adamw_torch", "adamw_torch_fused") else _STATES.get(name)


def room_for(model: nn.Module, device: torch.device) -> int | None:
    """What this model could have of the device. None for the host."""
    allocator = AllocatorProbe.of(device)
    if allocator is None:
        return None
    torch.empty(1, device=device)  # an idle allocator has no statistics
    memory = allocator.read(fresh=True)
    own = census.bytes_of(weight for weight in model.parameters() if weight.device.type == device.type)
    return memory.capacity - memory.allocated + own if memory and memory.capacity is not None else None


def weights_and_gradients(trainer: Any, model: nn.Module) -> int:
    """If every trained weight gets a gradient. DDP copies those into its buckets."""
    table = census.table(model)
    copies = 0 if facts.updates_in_backward(trainer.args) else 1 + (trainer.args.world_size > 1)
    return sum(table.places.values()) + table.gradients * copies


def must_stream(trainer: Any, model: nn.Module, settings: Settings) -> bool:
    """Before any error. A weight may never get a gradient, so where the stack can stream later, that is left to it."""
    if (room := room_for(model, trainer.args.device)) is None:
        return False
    if is_offloaded(model):  # it would not train as it is, so there is no stock run to keep to
        return weights_and_gradients(trainer, model) > _FILL * room
    knows_optimizer = states_per_weight(trainer) is not None and not getattr(trainer, "optimizer_cls_and_kwargs", None)
    can_wait = knows_optimizer and settings.allows("replay") and settings.allows("offload-optimizer")
    if (can_wait and trainer.args.world_size == 1) or obstacle(trainer, model) or forbidden_by(settings):
        return sum(census.places(model).values()) > room
    return weights_and_gradients(trainer, model) > room


def obstacle(trainer: Any, model: nn.Module) -> str | None:
    """Why this model cannot be trained from the host."""
    is_quantized = any(getattr(module, "hf_quantizer", None) is not None for module in model.modules())
    if is_quantized or any(type(w) is not nn.Parameter or not w.is_floating_point() for w in model.parameters()):
        return "its weights are quantized or sharded"
    if facts.is_placed_by_strategy(trainer):
        return "FSDP or DeepSpeed places its weights"
    if trainer.args.n_gpu > 1:
        return "nn.DataParallel copies all weights to each GPU; use torchrun, or make one GPU visible"
    if trainer.args.torch_compile or is_compiled(model):
        return "it is compiled"
    optimizer = facts.optimizer_name(trainer.args)
    if any(mark in optimizer for mark in ("bit", "paged", "lomo", "layerwise", "apex")):
        return f'optim="{optimizer}" needs its weights on the device'
    return None


def stream(model: nn.Module, device: torch.device) -> Streamer:
    if streamer := Streamer.of(model):
        streamer.attach(model)
    else:
        streamer = Streamer(model, device)
    empty_cache(device)
    return streamer


def cause_of(model: nn.Module) -> str:
    """In the user's terms."""
    places = census.places(model)
    if is_offloaded(model):
        away = " and ".join(f"{size(places[place])} on the {place}" for place in ("host", "disk") if place in places)
        return f"device_map left {away}, where accelerate keeps weights for inference only: they would not train"
    return f"{type(model).__name__} has {size(sum(places.values()))} of weights"


def refusal(trainer: Any, model: nn.Module, because: str, action: str, host_lacks: int | None = None) -> Finding:
    table, room = census.table(model, states_per_weight(trainer)), room_for(model, trainer.args.device)
    weights = sum(table.places.values())
    needed = weights + table.gradients + (table.optimizer_state or 0)
    lacking = host_lacks or (None if room is None else max(needed - room, 0))
    message = f"{cause_of(model)}. With gradients and optimizer state training takes {size(needed)}"
    if room is not None and needed > room:
        message += f", which is {size(needed - room)} more than {trainer.args.device} has"
    options = ["Load it without device_map."] if is_offloaded(model) and not lacking else []
    if lacking and room is not None:
        if needed / 2 < room and all(weight.itemsize == 4 for weight in model.parameters()):
            options.append(f"In bfloat16 it takes {size(needed / 2)}, which fits.")
        if weights < _FILL * room and needed > 1.5 * weights:
            options.append(f"With LoRA it takes about {size(weights)}, which fits.")
    return finding(
        "placement-impossible",
        None,
        f"{message}. It cannot be streamed from the host, because {because}.",
        action,
        advice=" ".join(options) or f"It would fit a device of {size(needed)}, plus room for activations.",
        argument="device_map" if is_offloaded(model) else None,
        needed_bytes=needed,
        missing_bytes=lacking,
    )


def forbidden_by(settings: Settings) -> str | None:
    if settings.allows(SWITCH):
        return None
    return 'mode="watch"' if settings.mode == "watch" else f"{SWITCH!r} is in `disable`"


def explain_refusal(trainer: Any, model: nn.Module, settings: Settings) -> None:
    because = forbidden_by(settings) or obstacle(trainer, model) or ""
    ambient.tell(refusal(trainer, model, because, "Trainer() raises its own error."))
    ambient.flush()
