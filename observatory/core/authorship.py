"""Whether code is a known library's, whose effect can be relied on, or the user's, which may do anything."""

import functools
from collections.abc import Collection, Iterator
from types import FunctionType, MethodType

from observatory.core.patching import Hook

LIBRARIES = frozenset(
    ("observatory", "torch", "transformers", "accelerate", "peft", "trl", "sentence_transformers", "deepspeed")
)
_MOST_WRAPPERS = 32


def is_library_code(function: object, libraries: Collection[str] = LIBRARIES) -> bool:
    """Whether a callable, and all that it wraps, is defined in these packages. `functools.wraps` hides nothing."""
    return all(package in libraries for package in _packages(function))


def _packages(function: object) -> Iterator[str]:
    for _ in range(_MOST_WRAPPERS):
        if isinstance(function, Hook):
            function = function.__wrapped__
        elif isinstance(function, MethodType):
            function = function.__func__
        elif isinstance(function, functools.partial):
            yield from _packages(function.func)
            function = getattr(function, "__wrapped__", None)
        else:
            module = function.__globals__.get("__name__") if isinstance(function, FunctionType) else None
            yield str(module or type(function).__module__).partition(".")[0]
            function = getattr(function, "__wrapped__", None)
        if function is None:
            return
