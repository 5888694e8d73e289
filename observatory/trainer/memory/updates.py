"""Runs the optimizer's step so that most failures come before it has changed anything."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from observatory.core.oom import is_oom
from observatory.core.patching import Call
from observatory.remedies.optimizer_state import allocate_state, try_scratch
from observatory.remedies.paged_optimizer import PagedOptimizer

if TYPE_CHECKING:
    from observatory.trainer.memory.recovery import OomRecovery


class Update:
    def __init__(
        self, recovery: "OomRecovery", optimizer: Any, paging: PagedOptimizer, may_page: Callable[[], bool]
    ) -> None:
        assert recovery.window
        self._recovery, self._ledger, self._window = recovery, recovery.session.ledger, recovery.window
        self._optimizer, self._paging, self._may_page = optimizer, paging, may_page
        self._list_weights()
        self._applied_at: int | None = None  # the ledger's count, which moves on once the scheduler has followed
        self._applying = False
        self._versions: list[int] | None = None

    def _list_weights(self) -> None:
        groups = self._optimizer.param_groups
        self._weights = [weight for group in groups for weight in group["params"]]
        self._groups, self._states = len(groups), len(self._weights)

    @property
    def is_half_applied(self) -> bool:
        return self._applied_at == self._ledger.updates or self.obstacle() is not None or self._paging.pages_done > 0

    def obstacle(self, error: object = None) -> str | None:
        """To a retry."""
        if self._applying and self._versions == [weight._version for weight in self._weights]:
            # The first step of an optimizer that we cannot allocate for, and no weight has been touched.
            self._optimizer.state.clear()
            self._applying = False
        return "the update was half applied" if self._applying or self._paging.is_applying else None

    def around_step(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(call, args, kwargs)

    def run(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._window.is_running:
            return call(*args, **kwargs)
        recovery, optimizer = self._recovery, self._optimizer
        try:
            if recovery.is_wary or len(optimizer.state) < self._states or len(optimizer.param_groups) != self._groups:
                return self._attempt(call, args, kwargs, recovery.is_wary)
            self._applying, self._versions = True, None
            result = call(*args, **kwargs)
            self._applying, self._applied_at = False, self._ledger.updates
            return result
        except Exception as error:
            if not is_oom(error):
                raise
            raised = [error]
        again = functools.partial(self._attempt, call, args, kwargs, True)
        return recovery.retries.until_it_fits(raised, again, "optimizer", self.obstacle)

    def _attempt(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], is_risky: bool) -> Any:
        """A risky step, or one that makes new state, has its scratch memory tried first."""
        optimizer = self._optimizer
        if self._paging.engaged:
            self._paging.step(call, *args, **kwargs)
            self._applied_at = self._ledger.updates
            return None
        if len(optimizer.param_groups) != self._groups:
            self._list_weights()
        if (known := len(optimizer.state)) < self._states:
            allocate_state(optimizer)
            is_risky = is_risky or len(optimizer.state) > known
        # A rehearsal may ask for too much, so it is made only where there is a rung to answer it with.
        self._versions = self._rehearse() if is_risky and self._may_page() else None
        self._applying = True
        result = call(*args, **kwargs)
        self._applying, self._applied_at = False, self._ledger.updates
        return result

    def _rehearse(self) -> list[int] | None:
        """Returns the versions of the weights, where those would show a first step that has begun."""
        try_scratch(self._optimizer)
        # Writes through .data leave no trace in a version, so only torch's own optimizers are trusted to show theirs.
        fresh = not self._optimizer.state and type(self._optimizer).__module__.startswith("torch.optim.")
        return [weight._version for weight in self._weights] if fresh else None
