"""Tries a failed piece of a step again, each time with a further remedy, and says what it took."""

import contextlib
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.utils.checkpoint import CheckpointError

from observatory.core.findings import Repeats
from observatory.core.oom import is_oom
from observatory.core.patching import Call
from observatory.core.text import listed
from observatory.integrations.transformers import adapter
from observatory.integrations.transformers.attributes import state_of
from observatory.integrations.transformers.memory.outside_gradients import OutsideGradients
from observatory.memory.failure import Failure
from observatory.memory.remedies import kernels
from observatory.memory.remedies.checkpointing import Checkpointing
from observatory.memory.remedies.reclaim import Reclaimed
from observatory.memory.remedies.remedy import UNAFFECTED, Remedy
from observatory.memory.remedies.streamed_weights import STREAMED
from observatory.snapshots.module_state import ModuleState

if TYPE_CHECKING:
    from observatory.integrations.transformers.memory.recovery import OomRecovery

# An error this soon after the last shows that reclaiming alone does not last.
_RECURRENCE = 10
_DOUBLED = "a parameter outside the model got a part of its gradient twice, which counts if anything updates it"


class Retries:
    def __init__(self, part: "OomRecovery") -> None:
        self._part = part
        self._repeats = Repeats()
        self._freed = Reclaimed(0, 0, 0)
        self._last_failure_step: int | None = None
        self._in_use: int | None = None  # after the last reclaiming of this recovery
        self.left_changed: list[str] = []  # by the last attempt that failed

    def until_it_fits(
        self,
        raised: list[Exception],
        attempt: Call,
        phase: str,
        rewind: Callable[[Any], str | None],
        since: int | None = None,
    ) -> Any:
        """`rewind` undoes a failed attempt, or says why it cannot. It began at mark `since`, or else at the last.

        The first error is taken out of `raised`, so that no frame of its own traceback holds it.
        """
        part = self._part
        bookmark = len(part.session.run.timeline.marks) if since is None else since
        failures, tried = list[Failure](), list[Remedy | None]()
        before: ModuleState | None = None
        self._in_use = None
        outside = OutsideGradients(part.trainer)
        while True:
            try:
                if raised:
                    raise raised.pop()
                before = part.session.guarded(part, state_of, part.trainer)
                with outside.watching() if self._repeats_backward(failures) else contextlib.nullcontext():
                    result = attempt()
            except Exception as error:
                if not ((misfit := self.misfit(error)) or is_oom(error)):
                    raise
                part.session.run.timeline.rebook(bookmark, "recovery")
                failure = part.failure_of(error, _phase_of(error, phase), part.window.elements if part.window else 0)
                self.left_changed = (before and part.session.guarded(part, self._written, before, failure)) or []
                if misfit:
                    part.ladder.drop(misfit)
                    failure = failures[-1] if failures else failure
                if failures or not misfit:
                    failures.append(failure)
                if not part.session.guarded(part, self._prepare_retry, failure, tried, lambda e=error: rewind(e)):
                    raise
            else:
                self.left_changed = []
                if failures:
                    part.session.guarded(part, self._report, failures, tried, before, outside.any_was_left)
                return result

    def _repeats_backward(self, failures: list[Failure]) -> bool:
        window = self._part.window
        return window is not None and (window.has_earlier_batches or any(f.phase != "forward" for f in failures))

    def misfit(self, error: Exception) -> Remedy | None:
        """Checkpointing a model that we do not know can trip over an operation in place, or over another path."""
        remedy = next((remedy for remedy in self._part.ladder.engaged if isinstance(remedy, Checkpointing)), None)
        is_first = (
            remedy is not None and not remedy.has_worked and isinstance(error, RuntimeError) and not is_oom(error)
        )
        return remedy if is_first or isinstance(error, CheckpointError) else None

    def _prepare_retry(self, failure: Failure, tried: list[Remedy | None], rewind: Callable[[], str | None]) -> bool:
        """Adds the next remedy to `tried`. None stands for reclaiming alone."""
        part = self._part
        part.disturb()
        if obstacle := rewind() or self._barred_as_inexact():
            part.ladder.obstacles = {"replay": obstacle}
            return False
        freed, step, last = self._reclaim(failure), part.session.step or 0, self._last_failure_step
        self._last_failure_step = step
        recurs = last is not None and step - last <= _RECURRENCE and freed.garbage < (failure.requested or 1)
        if part.streaming and (recurs or None in tried) and part.streaming.make_room(failure):
            self._reclaim(failure, has_run=False)
            return True
        remedy = None
        if recurs or None in tried:
            remedy = part.climb(failure)
            if remedy is None and None in tried:
                return False
            part.slowdown.costs.changed()
            self._reclaim(failure, has_run=False)
        tried.append(remedy)
        self._freed = freed if len(tried) == 1 else self._freed
        return True

    def _reclaim(self, failure: Failure, has_run: bool = True) -> Reclaimed:
        """A full collection is slow. It is made again only if an attempt has left more in use than the last one."""
        part = self._part
        may_be_garbage = failure.on_host or self._in_use is None or part.used() > self._in_use
        freed = part.reclaim(collect=has_run and may_be_garbage)
        self._in_use = part.used()
        return freed

    def _barred_as_inexact(self) -> str | None:
        cause = self._part.window and self._part.window.why_inexact
        return f"exact=True forbids it, since {cause}" if cause and self._part.settings.exact else None

    def _written(self, before: ModuleState, failure: Failure) -> list[str]:
        window = self._part.window
        is_updated = failure.phase == "optimizer" or (window is not None and window.stepped_inside)
        return before.changed_tensors(self._part.session.buffers, trained_too=not is_updated)

    def _why_inexact(self, before: ModuleState, failure: Failure) -> str | None:
        """What the replay has changed, the attempt that failed may have changed too."""
        part = self._part
        if part.split in part.ladder.engaged:
            return "a split batch rounds differently and draws other dropout masks"
        if part.window and part.window.why_inexact:
            return part.window.why_inexact
        if lost := self._written(before, failure):
            return f"the forward pass writes to {listed(lost)}, which a replay does not put back"
        return kernels.CHANGED if kernels.silent_refusals(part.session.run.allocator, [part.trainer.model]) else None

    def _moved_on(self, before: ModuleState) -> list[str]:
        return sorted(before.changed_values(self._part.session.buffers.rewound)) + before.moved_beside()

    def _report(self, failures: list[Failure], tried: list[Remedy | None], before: ModuleState, doubled: bool) -> None:
        part = self._part
        assert part.window
        # After the cache was cleared, an error tells real use from fragmentation better than the first one did.
        remedies, first = part.ladder.engaged, next(f for f in reversed(failures[:2]) if f.phase == failures[0].phase)
        if not (self._repeats.speaks() or any(tried)):
            return
        means = " and ".join(remedy.describe() for remedy in remedies) or "the memory that was reclaimed"
        cause = self._why_inexact(before, first) or (_DOUBLED if doubled else None)
        caveats = " ".join(filter(None, (remedy.caveat() for remedy in remedies)))
        exact, effect = cause is None, f"This is inexact: {cause}." if cause else caveats or UNAFFECTED
        if exact and adapter.overrides(part.trainer, "training_step"):
            effect += " Whatever else this Trainer's training_step changes, such as an EMA, was changed again."
        if exact and first.phase != "optimizer" and (kept := self._moved_on(before)):
            effect += f" That is, unless they depend on {listed(kept)}, which was not rewound."
        if part.streaming in tried:
            part.say(
                "offload-fallback",
                part.what_happened(first),
                f"{STREAMED} {effect}",
                corrected=True,
                streamed=True,
                exact=exact,
            )
        part.say(
            "oom-recovered",
            part.what_happened(first),
            f"{'Repeated the update' if first.phase == 'optimizer' else 'Replayed the step'} with {means}. {effect}",
            advice=part.advice_for(first, max(part.split.parts, 2)),
            corrected=True,
            phase=first.phase,
            remedies=[remedy.switch for remedy in remedies] or ["reclaim"],
            exact=exact,
            attempts=len(failures) + 1,
            requested_bytes=first.requested,
            allocated_bytes=first.memory and first.memory.allocated,
            capacity_bytes=first.memory and first.memory.capacity,
            fragmented=first.is_fragmentation,
            occurrences=self._repeats.count,
            **self._freed.evidence(),
        )


def functions_of(error: BaseException) -> set[str]:
    return {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}


def _phase_of(error: BaseException, otherwise: str) -> str:
    """A retry of clipping runs the whole window again."""
    functions = functions_of(error)
    return "backward" if "backward" in functions else "forward" if "run_all" in functions else otherwise
