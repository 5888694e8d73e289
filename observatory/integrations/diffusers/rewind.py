"""What a failed call leaves changed, taken down beforehand so that a retry gives the same output."""

import copy
from typing import Any

import torch
from torch import nn

from observatory.integrations.diffusers import components
from observatory.snapshots.random_state import capture_random

_SWITCHES = ("scale", "_disable_adapters", "_active_adapter")  # of an IP-Adapter's processors and of peft's layers


class Rewind:
    def __init__(self, pipe: Any, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._random = capture_random(device)
        given = [
            item for value in (*args, *kwargs.values()) for item in (value if type(value) in (list, tuple) else [value])
        ]
        self._generators = [(item, item.get_state()) for item in given if isinstance(item, torch.Generator)]
        # A pipeline may scale its latents in place, and pop keys from what it is given.
        latents = kwargs.get("latents")
        self._latents = (latents, latents.clone()) if isinstance(latents, torch.Tensor) else None
        self._mappings = [(value, dict(value)) for value in kwargs.values() if type(value) is dict]
        self._mappings += [(vars(s), _one_deep(vars(s))) for s in components.schedulers_of(pipe)]
        modules = components.working(pipe).values()
        self._dtypes = [(module, w.dtype) for module in modules if (w := components.first_weight(module)) is not None]
        self._mappings += [(scales, dict(scales)) for module in modules for scales in _lora_scales(module)]
        self._processors = [found for module in modules for found in _processors(module)]
        has_callback = any(name.startswith("callback") and value for name, value in kwargs.items())
        self._switches = [found for module in modules for found in _switches(module)] if has_callback else []

    def restore(self, pipe: Any) -> None:
        for mapping, saved in self._mappings:
            mapping.clear()
            mapping.update(_one_deep(saved))
        for attributes, saved in self._switches:
            attributes.update(_one_deep(saved))
        for layer, processor in self._processors:
            layer.set_processor(processor)
        if self._latents:
            self._latents[0].copy_(self._latents[1])
        for module, dtype in self._dtypes:  # a VAE is cast up for decoding
            if (weight := components.first_weight(module)) is not None and weight.dtype != dtype:
                module.to(dtype)
        if hasattr(pipe, "maybe_free_model_hooks"):  # also resets the caches of a denoiser
            pipe.maybe_free_model_hooks()
        self._random.restore()
        for generator, state in self._generators:
            generator.set_state(state)


def _one_deep(attributes: dict[str, Any]) -> dict[str, Any]:
    """Multistep schedulers keep their last outputs in lists."""
    return {name: copy.copy(value) if type(value) is list else value for name, value in attributes.items()}


def _switches(model: nn.Module) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """A step callback may turn an adapter off part of the way."""
    found = ((own, {name: own[name] for name in _SWITCHES if name in own}) for own in map(vars, model.modules()))
    return [(own, _one_deep(saved)) for own, saved in found if saved]


def _processors(model: nn.Module) -> list[tuple[Any, Any]]:
    """Perturbed-attention guidance swaps them for a call, and swaps them back only if it gets to its end."""
    return [(layer, layer.processor) for layer in model.modules() if hasattr(type(layer), "set_processor")]


def _lora_scales(model: nn.Module) -> list[dict[str, float]]:
    """A forward pass multiplies them by the call's LoRA scale, and divides again only if it gets to its end."""
    layers = model.modules() if hasattr(model, "peft_config") else ()
    return [scales for layer in layers if isinstance(scales := vars(layer).get("scaling"), dict)]
