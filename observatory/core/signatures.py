"""Whether a function has the arguments that a hook reads. A hook is called as `around(function, *args, **kwargs)`."""

import inspect
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any


class UnexpectedTarget(Exception):
    """What was to be patched is missing or has another signature."""


def check(owner: object, name: str, takes: int = 0, around: Callable[..., Any] | None = None) -> Signature:
    """It must accept `takes` positional arguments, and have none that `around` reads in another place."""
    try:
        (signature := inspect.signature(getattr(owner, name))).bind_partial(*[None] * takes)
        if around and takes:
            _check_places(_named(inspect.signature(around))[1 : takes + 1], _named(signature))
    except (AttributeError, TypeError) as error:
        label = getattr(owner, "__name__", type(owner).__name__)
        raise UnexpectedTarget(f"{label}.{name} is not as expected: {error}") from None
    return signature


def fitted(around: Callable[..., Any], target: Signature, takes: int) -> Callable[..., Any]:
    """A subclass may have given the arguments that `around` reads other names, or defaults."""
    leading = list(target.parameters.values())[:takes]
    pairs = zip(_named(inspect.signature(around))[1:], leading, strict=False)
    if all(_is_alike(ours, its) for ours, its in pairs if its.kind is Parameter.POSITIONAL_OR_KEYWORD):
        return around

    def by_position(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for parameter in leading[len(args) :]:
            if (value := kwargs.pop(parameter.name, parameter.default)) is parameter.empty:
                break
            args += (value,)
        return around(call, *args, **kwargs)

    return by_position


def _named(signature: Signature) -> list[Parameter]:
    starred = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return [parameter for parameter in signature.parameters.values() if parameter.kind not in starred]


def _check_places(read: list[Parameter], given: list[Parameter]) -> None:
    places = {parameter.name: place for place, parameter in enumerate(given)}
    for place, parameter in enumerate(read):
        if places.get(parameter.name, place) != place:
            raise TypeError(f"{parameter.name} is not argument {place + 1}")


def _is_alike(ours: Parameter, its: Parameter) -> bool:
    return ours.kind is its.kind and ours.name == its.name and ours.default is its.default
