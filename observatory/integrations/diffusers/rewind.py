"""Snapshots of all that a failed call leaves changed, so that a retry gives the same output."""

import copy
from typing import Any

import torch
from torch import nn

from observatory.compat.diffusers import ADAPTER_SWITCHES
from observatory.integrations.diffusers import components
from observatory.snapshots.random_state import capture_random
from observatory.snapshots.snapshot import Snapshot, Snapshots


def snapshot_call(pipe: Any, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Snapshot:
    """Of the pipeline, of the call's arguments, and of the random state."""
    models = components.working(pipe).values()
    layers = [layer for model in models for layer in model.modules()]
    given = [
        item for value in (*args, *kwargs.values()) for item in (value if type(value) in (list, tuple) else [value])
    ]
    has_callback = any(name.startswith("callback") and value for name, value in kwargs.items())
    latents = kwargs.get("latents")
    return Snapshots(
        *(_Mapping(value) for value in kwargs.values() if type(value) is dict),  # a pipeline may pop keys from them
        *(_Mapping(vars(scheduler)) for scheduler in components.schedulers_of(pipe)),
        *(_Mapping(scales) for model in models for scales in _lora_scales(model)),
        _AdapterSwitches(layers) if has_callback else None,
        _AttentionProcessors(layers),
        _Latents(latents) if isinstance(latents, torch.Tensor) else None,
        *map(_Dtype, models),
        _ModelHooks(pipe),
        capture_random(device),
        *(_Generator(item) for item in given if isinstance(item, torch.Generator)),
    )


class _Mapping:
    def __init__(self, mapping: dict[str, Any]) -> None:
        self._mapping, self._saved = mapping, _one_deep(mapping)

    def restore(self) -> None:
        self._mapping.clear()
        self._mapping.update(_one_deep(self._saved))


class _AdapterSwitches:
    """A step callback may turn an adapter off part of the way."""

    def __init__(self, layers: list[nn.Module]) -> None:
        found = ((own, {name: own[name] for name in ADAPTER_SWITCHES if name in own}) for own in map(vars, layers))
        self._saved = [(own, _one_deep(switches)) for own, switches in found if switches]

    def restore(self) -> None:
        for attributes, switches in self._saved:
            attributes.update(_one_deep(switches))


class _AttentionProcessors:
    """Perturbed-attention guidance swaps them for a call, and swaps them back only if it gets to its end."""

    def __init__(self, layers: list[Any]) -> None:
        self._saved = [(layer, layer.processor) for layer in layers if hasattr(type(layer), "set_processor")]

    def restore(self) -> None:
        for layer, processor in self._saved:
            layer.set_processor(processor)


class _Latents:
    """A pipeline may scale them in place."""

    def __init__(self, latents: torch.Tensor) -> None:
        self._latents, self._saved = latents, latents.clone()

    def restore(self) -> None:
        self._latents.copy_(self._saved)


class _Dtype:
    """A VAE is cast up for decoding."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._saved = model, _dtype_of(model)

    def restore(self) -> None:
        if _dtype_of(self._model) != self._saved:
            self._model.to(self._saved)


class _ModelHooks:
    """Before a call, offloaded models are on the host and the denoiser's caches are empty."""

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe

    def restore(self) -> None:
        if hasattr(self._pipe, "maybe_free_model_hooks"):
            self._pipe.maybe_free_model_hooks()


class _Generator:
    def __init__(self, generator: torch.Generator) -> None:
        self._generator, self._saved = generator, generator.get_state()

    def restore(self) -> None:
        self._generator.set_state(self._saved)


def _one_deep(attributes: dict[str, Any]) -> dict[str, Any]:
    """Multistep schedulers keep their last outputs in lists."""
    return {name: copy.copy(value) if type(value) is list else value for name, value in attributes.items()}


def _dtype_of(model: nn.Module) -> torch.dtype | None:
    return next((weight.dtype for weight in model.parameters()), None)


def _lora_scales(model: nn.Module) -> list[dict[str, float]]:
    """A forward pass multiplies them by the call's LoRA scale, and divides again only if it gets to its end."""
    layers = model.modules() if hasattr(model, "peft_config") else ()
    return [scales for layer in layers if isinstance(scales := vars(layer).get("scaling"), dict)]
