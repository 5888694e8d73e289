"""Runs the optimizer's step so that most failures come before it has changed anything."""

import functools
from typing import Any

from observatory.compat.torch import version_of
from observatory.core.patching import Call
from observatory.memory.remedies.optimizer_state import allocate_state, try_scratch
from observatory.memory.step_retry import StepRetry


class Update:
    def __init__(self, optimizer: Any, retry: StepRetry) -> None:
        self.optimizer, self._retry, self._replay = optimizer, retry, retry.replay
        self._remedies, self._paging = retry.remedies, retry.remedies.paging
        self._list_weights()
        self._applying = self._is_in_wrapper = False
        self._versions: list[int] | None = None

    def _list_weights(self) -> None:
        groups = self.optimizer.param_groups
        self._weights = [weight for group in groups for weight in group["params"]]
        self._groups = len(groups)

    @property
    def is_half_applied(self) -> bool:
        has_begun = self._replay.is_updated or self._is_in_wrapper or self._paging.pages_done > 0
        return has_begun or self.obstacle() is not None

    def obstacle(self, error: object = None) -> str | None:
        """To a retry."""
        if self._applying and self._versions == [version_of(weight) for weight in self._weights]:
            # The first step of an optimizer that we cannot allocate for, and no weight has been touched.
            self.optimizer.state.clear()
            self._applying = False
        return "the update was half applied" if self._applying or self._paging.is_applying else None

    def run(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._replay.is_running:
            return call(*args, **kwargs)
        attempt = functools.partial(self._attempt, functools.partial(call, *args, **kwargs))
        return self._retry.run(
            "optimizer", lambda: attempt(self._remedies.is_wary), self.obstacle, lambda: attempt(True)
        )

    def run_wrapper(self, call: Call) -> Any:
        """Around the step of something that a script has put around the optimizer."""
        self._is_in_wrapper = True
        result = call()
        self._is_in_wrapper, self._replay.is_updated = False, True
        return result

    def _attempt(self, call: Call, is_risky: bool) -> Any:
        """A risky step, or one that makes new state, has its scratch memory tried first."""
        optimizer = self.optimizer
        if self._paging.engaged:
            self._paging.step(call)
            self._replay.is_updated = True
            return None
        if len(optimizer.param_groups) != self._groups:
            self._list_weights()
        if (known := len(optimizer.state)) < len(self._weights):
            allocate_state(optimizer)
            is_risky = is_risky or len(optimizer.state) > known
        # A rehearsal may ask for too much, so it is made only where there is a remedy to answer it with.
        self._versions = self._rehearse() if is_risky and self._remedies.may_page else None
        self._applying = True
        result = call()
        self._applying, self._replay.is_updated = False, True
        return result

    def _rehearse(self) -> list[int] | None:
        """Returns the versions of the weights, where those would show a first step that has begun."""
        try_scratch(self.optimizer)
        # Writes through .data leave no trace in a version, so only torch's own optimizers are trusted to show theirs.
        fresh = not self.optimizer.state and type(self.optimizer).__module__.startswith("torch.optim.")
        return [version_of(weight) for weight in self._weights] if fresh else None
