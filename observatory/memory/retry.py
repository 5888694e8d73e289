"""The one retry loop. It serves training, evaluation, loading and pipelines."""

import traceback
from collections.abc import Callable
from typing import TypeVar

from observatory.core.oom import is_oom

T = TypeVar("T")


def until_it_fits(
    attempt: Callable[[], T],
    make_room: Callable[[Exception], object],
    again: Callable[[], T] | None = None,
    is_retried: Callable[[Exception], object] = is_oom,
) -> T:
    """Calls `attempt`, and after each out-of-memory error `again`, which is `attempt` unless it is given.

    `make_room` gets the error. It rewinds what the attempt has changed and applies the next remedy, and returns whether
    there was one. If not, the error is raised as it came.
    """
    while True:
        try:
            return attempt()
        except Exception as error:
            if not (is_retried(error) and make_room(error)):
                raise
            traceback.clear_frames(error.__traceback__)
        # Outside the except block, since the traceback holds the activations.
        attempt = again or attempt
