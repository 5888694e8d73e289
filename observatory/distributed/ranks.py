"""What ranks tell each other. It goes through torch.distributed's key-value store, so it adds no collective."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from observatory.compat.torch import TorchDispatchMode, collectives_begun, default_store

_ANSWER_WAIT = 2.0
_LONGEST_WAIT = 60.0


class NoAnswerError(Exception):
    """A rank did not answer in time."""


def _store() -> Any:
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return None
    return default_store()


def agree(key: str, proposal: str) -> str:
    """The first rank's proposal for this key wins."""
    store = _store()
    return proposal if store is None else str(store.compare_set(f"observatory/{key}", "", proposal).decode())


def least(key: str, own: int) -> int:
    """Of all ranks' numbers."""
    if (store := _store()) is None:
        return own
    name, lowest = f"observatory/{key}", agree(key, str(own))
    while own < int(lowest):
        lowest = store.compare_set(name, lowest, str(own)).decode()
    if store.add(f"{name}/counted", 1) == dist.get_world_size():
        store.set(f"{name}/all", "1")
    deadline = time.monotonic() + _LONGEST_WAIT
    while not store.check([f"{name}/all"]):  # not store.wait(), in which a signal is not handled
        if time.monotonic() > deadline:
            raise NoAnswerError(key)
        time.sleep(0.01)
    return int(store.get(name))


@functools.cache
def attempt() -> str:
    """The same on all ranks, and new after a restart.

    torchrun's store outlives its workers, and each node counts only the restarts that it has caused. So a process that
    finds its own rank in the latest attempt begins the next.
    """
    if (store := _store()) is None:
        return "1"
    key = f"attempt/{dist.get_world_size()}"
    number = agree(key, "1")
    while store.add(f"observatory/{key}/{number}/{dist.get_rank()}", 1) > 1:
        number = store.compare_set(f"observatory/{key}", number, str(int(number) + 1)).decode()
    return f"{key}/{number}"


def look_up(key: str) -> str | None:
    store = _store()
    if store is None or not store.check([f"observatory/{key}"]):
        return None
    return str(store.get(f"observatory/{key}").decode())


def briefly(ask: Callable[[], str | None], seconds: float = _ANSWER_WAIT) -> str | None:
    """For a job that is failing, whose store may have gone with its rank."""
    answers: list[str | None] = []

    def work() -> None:
        try:
            answers.append(ask())
        except RuntimeError:
            answers.append(None)

    thread = threading.Thread(target=work, name="observatory-store", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # the interpreter is shutting down
        return None
    thread.join(seconds)
    return answers[0] if answers else None


def collectives_so_far() -> int:
    """Counts the collectives that this rank has begun in the default group."""
    return 0 if _store() is None else collectives_begun()


class _NoCollectives(TorchDispatchMode):
    supports_higher_order_operators = True
    was_tried = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            self.was_tried = True
            raise RuntimeError(f"{func} in work that this rank does alone")
        return func(*args, **(kwargs or {}))


def alone(experiment: Callable[[], Any]) -> tuple[Any, bool]:
    """Its result, and whether it tried a collective. That raises: it would pair with whichever the others wait in."""
    if _store() is None:
        return experiment(), False
    with _NoCollectives() as mode:  # type: ignore[no-untyped-call]
        return experiment(), mode.was_tried
