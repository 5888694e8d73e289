"""Runs the optimizer's step so that most failures come before it has changed anything."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from observatory.core.oom import is_oom
from observatory.core.patching import Call
from observatory.memory.remedies.optimizer_state import allocate_state, try_scratch
from observatory.memory.remedies.paged_optimizer import PagedOptimizer

if TYPE_CHECKING:
    from observatory.integrations.transformers.memory.recovery import OomRecovery


class Update:
    def __init__(
        self, recovery: "OomRecovery", optimizer: Any, paging: PagedOptimizer, may_page: Callable[[], bool]
    ) -> None:
        assert recovery.window
        self._recovery, self._window = recovery, recovery.window
        self._optimizer, self._paging, self._may_page = optimizer, paging, may_page
        self._list_weights()
        self._applying = self._is_in_wrapper = False
        self._versions: list[int] | None = None

    def _list_weights(self) -> None:
        groups = self._optimizer.param_groups
        self._weights = [weight for group in groups for weight in group["params"]]
        self._groups = len(groups)

    @property
    def is_half_applied(self) -> bool:
        has_begun = self._window.is_updated or self._is_in_wrapper or self._paging.pages_done > 0
        return has_begun or self.obstacle() is not None

    def obstacle(self, error: object = None) -> str | None:
        """To a retry."""
        if self._applying and self._versions == [weight._version for weight in self._weights]:
            # The first step of an optimizer that we cannot allocate for, and no weight has been touched.
            self._optimizer.state.clear()
            self._applying = False
        return "the update was half applied" if self._applying or self._paging.is_applying else None

    def run(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._window.is_running:
            return call(*args, **kwargs)
        optimizer, is_wary = self._optimizer, self._recovery.is_wary
        try:
            if is_wary or len(optimizer.state) < len(self._weights) or len(optimizer.param_groups) != self._groups:
                return self._attempt(call, args, kwargs, is_wary)
            self._applying, self._versions = True, None  # as on nearly every step, there is nothing to prepare
            result = call(*args, **kwargs)
            self._applying, self._window.is_updated = False, True
            return result
        except Exception as error:
            if not is_oom(error):
                raise
            raised = [error]
        again = functools.partial(self._attempt, call, args, kwargs, True)
        return self._recovery.retries.until_it_fits(raised, again, "optimizer", self.obstacle)

    def run_wrapper(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Around the step of something that a script has put around the optimizer."""
        self._is_in_wrapper = True
        result = call(*args, **kwargs)
        self._is_in_wrapper, self._window.is_updated = False, True
        return result

    def _attempt(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], is_risky: bool) -> Any:
        """A risky step, or one that makes new state, has its scratch memory tried first."""
        optimizer = self._optimizer
        if self._paging.engaged:
            self._paging.step(call, *args, **kwargs)
            self._window.is_updated = True
            return None
        if len(optimizer.param_groups) != self._groups:
            self._list_weights()
        if (known := len(optimizer.state)) < len(self._weights):
            allocate_state(optimizer)
            is_risky = is_risky or len(optimizer.state) > known
        # A rehearsal may ask for too much, so it is made only where there is a remedy to answer it with.
        self._versions = self._rehearse() if is_risky and self._may_page() else None
        self._applying = True
        result = call(*args, **kwargs)
        self._applying, self._window.is_updated = False, True
        return result

    def _rehearse(self) -> list[int] | None:
        """Returns the versions of the weights, where those would show a first step that has begun."""
        try_scratch(self._optimizer)
        # Writes through .data leave no trace in a version, so only torch's own optimizers are trusted to show theirs.
        fresh = not self._optimizer.state and type(self._optimizer).__module__.startswith("torch.optim.")
        return [weight._version for weight in self._weights] if fresh else None
