"""Whether a function has the arguments that a hook reads. A hook is called as `around(function, *args, **kwargs)`."""

import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import Any

from observatory.core.errors import OwnError

_STARRED = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class UnexpectedTarget(OwnError):
    """What was to be patched is missing or has another signature."""


def check(owner: object, name: str, takes: int = 0, read: Sequence[Parameter] = ()) -> Signature:
    """It must accept `takes` positional arguments, and have none of `read` in another place."""
    try:
        (signature := inspect.signature(getattr(owner, name))).bind_partial(*[None] * takes)
        for given in (_definitions(owner, name) or [_named(signature)]) if read else []:
            _check_places(read, given)
    except (AttributeError, TypeError, OwnError) as error:
        label = getattr(owner, "__name__", type(owner).__name__)
        cause = "it is missing" if isinstance(error, AttributeError) else "it takes other arguments"
        raise UnexpectedTarget(
            f"{label}.{name} is not as expected: {error if isinstance(error, OwnError) else cause}"
        ) from None
    return signature


def fitted(owner: object, name: str, around: Callable[..., Any], takes: int) -> Callable[..., Any]:
    """Checks the target. `around` reads those of the first `takes` arguments that it names."""
    read = _named(inspect.signature(around))[1 : takes + 1] if takes else []
    check(owner, name, takes)
    return by_position(owner, name, around, [parameter.name for parameter in read]) if read else around


def by_position(owner: object, name: str, around: Callable[..., Any], reads: Sequence[str]) -> Callable[..., Any]:
    """Checks the target, and gives `around` the arguments that it `reads` by position, however they were passed."""
    read = [Parameter(each, Parameter.POSITIONAL_OR_KEYWORD) for each in reads]
    leading = _named(check(owner, name, len(read), read))[: len(read)]
    leading += read[len(leading) :]  # as under `*args`

    def completed(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for parameter in leading[len(args) :]:
            if (value := kwargs.pop(parameter.name, parameter.default)) is parameter.empty:
                return call(*args, **kwargs)  # through `*args`, which does not tell what may be left out
            args += (value,)
        return around(call, *args, **kwargs)

    return completed if reads else around


def _definitions(owner: object, name: str) -> list[list[Parameter]]:
    """The library's method and the last override. A wrapper's signature may be that of what it calls otherwise."""
    found = [method for kind in type(owner).__mro__ if inspect.isfunction(method := vars(kind).get(name))]
    signatures = [inspect.signature(found[0], follow_wrapped=False), inspect.signature(found[-1])] if found else []
    return [_named(signature)[1:] for signature in signatures]


def _named(signature: Signature) -> list[Parameter]:
    return [parameter for parameter in signature.parameters.values() if parameter.kind not in _STARRED]


def _check_places(read: Sequence[Parameter], given: list[Parameter]) -> None:
    places = {parameter.name: place for place, parameter in enumerate(given)}
    for place, parameter in enumerate(read):
        if places.get(parameter.name, place) != place:
            raise OwnError(f"{parameter.name} is not argument {place + 1}")
