"""Random number generators that a dataset, collator or module keeps as an attribute. No checkpoint holds those."""

import contextlib
import random
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from observatory.compat.torch import pytree

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class OwnGenerators:
    """Where such generators are. It notes the attributes, not the objects, since one may be replaced."""

    def __init__(self) -> None:
        self.places: dict[str, tuple[Any, str]] = {}  # by path: the object, and the name of its attribute

    @classmethod
    def of_data(cls, dataset: object, collator: object) -> "OwnGenerators":
        """Those of the dataset and the collator, and of any dataset or collator that they wrap."""
        found = cls()
        found.find("dataset", "dataset", dataset)
        found.find("data_collator", "data_collator", collator)
        return found

    @classmethod
    def of_model(cls, model: torch.nn.Module) -> "OwnGenerators":
        return cls.of_each(dict(model.named_modules()))

    @classmethod
    def of_each(cls, holders: Mapping[str, object]) -> "OwnGenerators":
        found = cls()
        for path, holder in holders.items():
            found.find("", path, holder)
        return found

    def __bool__(self) -> bool:
        return bool(self.places)

    def are_among(self, known: "OwnGenerators | None") -> bool:
        places = {(id(holder), name) for holder, name in known.places.values()} if known else set()
        return all((id(holder), name) in places for holder, name in self.places.values())

    def states(self) -> dict[str, Any]:
        """By attribute path, as plain values and tensors that a checkpoint can hold."""
        generators = ((key, getattr(*place, None)) for key, place in self.places.items())
        return {key: _state_of(generator) for key, generator in generators if isinstance(generator, _KINDS)}

    def snapshot(self) -> "GeneratorSnapshot":
        return GeneratorSnapshot(self, self.states())

    def load(self, states: dict[str, Any] | None) -> None:
        states = states or {}
        for key in states.keys() & self.places.keys():
            holder, name = self.places[key]
            if getattr(holder, name) is None:
                holder.create_rng()
            with contextlib.suppress(TypeError, ValueError, KeyError, RuntimeError):  # it is of another kind now
                _set_state(getattr(holder, name), states[key])

    def find(self, role: str, path: str, holder: object, *outer: object) -> None:
        """`role` is the attribute in which a wrapper keeps what it wraps. `outer` are the wrappers so far."""
        attributes = getattr(holder, "__dict__", {})
        names = [name for name, value in attributes.items() if _has_state(value)]
        if attributes.get("seed") is not None and "generator" in attributes and hasattr(holder, "create_rng"):
            names.append("generator")  # transformers' collators make theirs at the first batch
        self.places |= {f"{path}.{name}": (holder, name) for name in names}
        if (inner := attributes.get(role)) is not None and not any(inner is each for each in (holder, *outer)):
            self.find(role, f"{path}.{role}", inner, holder, *outer)


class GeneratorSnapshot(NamedTuple):
    """A snapshot of those generators."""

    generators: OwnGenerators
    states: dict[str, Any]

    def restore(self) -> None:
        self.generators.load(self.states)


def _has_state(value: object) -> bool:
    return isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return pytree.tree_map_only(np.ndarray, np.ndarray.tolist, state)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
