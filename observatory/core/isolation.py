"""Keeps a fault in one of our wrappers out of the call that it wraps."""

import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from observatory.core.errors import ObservatoryError
from observatory.core.oom import is_oom
from observatory.core.signals import reraise_if_signalled

Call = Callable[..., Any]
OnFault = Callable[[Exception], object]
_NOT_CALLED = object()


class _Failed(NamedTuple):
    """Not the error itself, whose traceback holds the activations."""

    kind: type[Exception]
    args: tuple[Any, ...]


def isolated(wrapper: Call, on_fault: OnFault, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Returns `wrapper(call, *args, **kwargs)`.

    If the wrapper's own code raises, `on_fault` hears of it, and the caller gets what `call` alone gives: its result or
    its error. It is called only if the wrapper has not done so.
    """
    outcome: object = _NOT_CALLED

    def user_call(*args: Any, **kwargs: Any) -> Any:
        nonlocal outcome
        outcome = _NOT_CALLED  # lets go of an earlier result
        try:
            outcome = call(*args, **kwargs)
        except Exception as error:
            outcome = _Failed(type(error), error.args)
            raise
        return outcome

    try:
        return wrapper(user_call, *args, **kwargs)
    except Exception as error:
        if isinstance(error, ObservatoryError) or is_oom(error) or _is_the_users(error):
            raise
        reraise_if_signalled(error)
        on_fault(error)
        if isinstance(outcome, _Failed):
            raise _users_error_behind(error) or outcome.kind(*outcome.args) from None
    return call(*args, **kwargs) if outcome is _NOT_CALLED else outcome


def user_call(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """For a wrapper that runs the user's code by another way than its `call`. Its errors then pass through too."""
    return call(*args, **kwargs)


def _is_the_users(error: BaseException) -> bool:
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(code.co_name == "user_call" and code.co_filename == user_call.__code__.co_filename for code in codes)


def _users_error_behind(fault: BaseException) -> BaseException | None:
    error = fault.__context__
    while error is not None and not _is_the_users(error):
        error = error.__context__
    return error
