"""What held the memory at an out-of-memory error, as the bars that the page draws."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_CODES = ("oom-recovered", "oom-fatal")
_PARTS = ("weights", "gradients", "optimizer_state", "activations", "logits", "other", "requested")
_MOST_LAYERS = 12


class Bar(NamedTuple):
    name: str
    bytes: float
    percent: float  # of the drawing's width


class Drawing(NamedTuple):
    parts: list[Bar]
    capacity: Bar | None
    layers: list[Bar]
    hidden_layers: int  # smaller ones


def breakdown_of(found: Mapping[str, Any]) -> Drawing | None:
    evidence = found["evidence"]
    if found["code"] not in _CODES or "activations_by_layer" not in evidence:
        return None
    parts = _amounts({name: evidence.get(f"{name}_bytes") for name in _PARTS})
    capacity = _amounts({"capacity": evidence.get("capacity_bytes")})
    width = max(sum(parts.values()), capacity.get("capacity", 0))
    layers = _grouped(_amounts(evidence["activations_by_layer"]))
    largest = sorted(layers, key=layers.__getitem__, reverse=True)[:_MOST_LAYERS]
    shown = {name: amount for name, amount in layers.items() if name in largest}
    return Drawing(
        _bars(parts, width),
        next(iter(_bars(capacity, width)), None),
        _bars(shown, max(shown.values(), default=0)),
        len(layers) - len(shown),
    )


def _amounts(given: object) -> dict[str, float]:
    """A record may hold anything."""
    items = given.items() if isinstance(given, dict) else ()
    return {str(name): amount for name, amount in items if isinstance(amount, int | float) and 0 < amount < 2**64}


def _grouped(layers: dict[str, float]) -> dict[str, float]:
    """Neighbours in one list that keep the same amount share a bar, where there are too many for one each."""
    if len(layers) <= _MOST_LAYERS:
        return layers
    runs: list[list[str]] = []
    for name, amount in layers.items():
        last = runs[-1][-1] if runs else None
        if last and last.rpartition(".")[0] == name.rpartition(".")[0] and layers[last] == amount:
            runs[-1].append(name)
        else:
            runs.append([name])
    return {f"{run[0]} to {run[-1].rpartition('.')[2]}, each" if run[1:] else run[0]: layers[run[0]] for run in runs}


def _bars(amounts: dict[str, float], width: float) -> list[Bar]:
    return [Bar(name, amount, round(100 * amount / width, 2)) for name, amount in amounts.items()]
