"""Keeps a fault in one of our wrappers out of the call that it wraps."""

import contextlib
import logging
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from observatory.core.errors import ObservatoryError
from observatory.core.privacy import describe
from observatory.core.signals import reraise_if_signalled

Call = Callable[..., Any]
OnFault = Callable[[Exception], object]
_NOT_CALLED = object()
_logged: set[str] = set()


class ErrorCopy(NamedTuple):
    """Not the error itself, whose traceback holds the activations."""

    kind: type[BaseException]
    args: tuple[Any, ...]
    attributes: dict[str, Any]

    @classmethod
    def of(cls, error: BaseException) -> "ErrorCopy":
        return cls(type(error), error.args, vars(error))

    def rebuilt(self) -> BaseException:
        error = self.kind.__new__(self.kind, *self.args)  # its __init__ may take other arguments than it passes on
        error.args = self.args
        vars(error).update(self.attributes)
        return error


def isolated(wrapper: Call, on_fault: OnFault, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Returns `wrapper(call, *args, **kwargs)`.

    If the wrapper's own code raises, `on_fault` hears of it, and the caller gets what `call` alone gives: its result or
    its error. It is called only if the wrapper has not done so. Where that would be wrong, `on_fault` must raise.
    """
    outcome: object = _NOT_CALLED

    def user_call(*args: Any, **kwargs: Any) -> Any:
        nonlocal outcome
        outcome = _NOT_CALLED  # lets go of an earlier result
        try:
            outcome = call(*args, **kwargs)
        except Exception as error:
            outcome = ErrorCopy.of(error)
            raise
        return outcome

    try:
        return wrapper(user_call, *args, **kwargs)
    except Exception as error:
        if isinstance(error, ObservatoryError) or _is_the_users(error):
            raise
        reraise_if_signalled(error)
        on_fault(error)
        if isinstance(outcome, ErrorCopy):
            raise _users_error_behind(error) or outcome.rebuilt() from None
    return call(*args, **kwargs) if outcome is _NOT_CALLED else outcome


def user_call(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """For a wrapper that runs the user's code by another way than its `call`. Its errors then pass through too."""
    return call(*args, **kwargs)


def log_fault(title: str, error: Exception) -> None:
    """Once, for a fault that no run can report. What we raise on purpose passes, as does a signal handler's error."""
    if isinstance(error, ObservatoryError):
        raise error
    reraise_if_signalled(error)
    if (message := f"{title} failed: {describe(error)}") not in _logged:
        _logged.add(message)
        logging.getLogger("observatory").warning("Observatory: %s", message)


@contextlib.contextmanager
def logging_faults(title: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log_fault(title, error)


def _is_the_users(error: BaseException) -> bool:
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(code.co_name == "user_call" and code.co_filename == user_call.__code__.co_filename for code in codes)


def _users_error_behind(fault: BaseException) -> BaseException | None:
    error = fault.__context__
    while error is not None and not _is_the_users(error):
        error = error.__context__
    return error
