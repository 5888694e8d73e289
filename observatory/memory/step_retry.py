"""Tries a failed piece of a step again, each time with a further remedy, and says what it took."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.checkpoint import CheckpointError

from observatory.core.findings import Repeats
from observatory.core.oom import is_oom
from observatory.core.patching import Call, Patches
from observatory.core.text import listed, size
from observatory.engine.order import Stage
from observatory.memory.failure import Failure
from observatory.memory.outside_gradients import OutsideGradients
from observatory.memory.plugin import MemoryPlugin
from observatory.memory.reclaim import Reclaimed
from observatory.memory.recovered import report_recovery
from observatory.memory.remedies import kernels
from observatory.memory.remedies.checkpointing import Checkpointing
from observatory.memory.remedies.remedy import UNAFFECTED, Remedy
from observatory.memory.remedies.streamed_weights import STREAMED
from observatory.memory.replay import StepReplay
from observatory.memory.rescues import Rescues
from observatory.memory.retry import until_it_fits
from observatory.memory.training_remedies import TrainingRemedies
from observatory.snapshots.module_state import ModuleFingerprint

_RECURRENCE = 10  # steps. An error this soon after the last shows that reclaiming alone does not last.
_DOUBLED = "a parameter outside the model got a part of its gradient twice, which counts if anything updates it"
Rewind = Callable[[BaseException], str | None]


@dataclass
class _Attempts:
    """Those of one recovery."""

    outside: OutsideGradients
    failures: list[Failure] = field(default_factory=list)
    tried: list[Remedy | None] = field(default_factory=list)  # None stands for reclaiming alone
    before: ModuleFingerprint | None = None  # the last retry
    freed: Reclaimed = Reclaimed(0, 0, 0)  # noqa: RUF009  # by the first reclaiming
    in_use: int | None = None  # after the last


class StepRetry:
    def __init__(self, plugin: MemoryPlugin, replay: StepReplay, remedies: TrainingRemedies) -> None:
        self._plugin, self._loop, self.replay, self.remedies = plugin, plugin.loop, replay, remedies
        self._repeats = Repeats()
        self._last_failure_step: int | None = None
        self.left_changed: list[str] = []  # by the last attempt that failed

    def run(self, phase: str, attempt: Call, rewind: Rewind, again: Call) -> Any:
        """`rewind` undoes a failed attempt, or says why it cannot. `again` makes each further attempt."""
        attempts: list[_Attempts] = []
        timeline = self._plugin.run.timeline
        since = len(timeline.marks)

        def make_room(error: Exception) -> object:
            if not attempts:
                attempts.append(_Attempts(OutsideGradients(self._loop.model)))
            timeline.rebook(since, "recovery")
            return self._plugin.is_on and self._plugin.guarded(self._make_room, attempts[0], error, phase, rewind)

        result = until_it_fits(attempt, make_room, lambda: self._try_again(attempts[0], again), self._is_retried)
        if attempts:
            self.left_changed = []
            if attempts[0].failures:
                self._plugin.guarded(self._report, attempts[0])
        return result

    def _is_retried(self, error: Exception) -> bool:
        return bool(self._misfit(error)) or is_oom(error)

    def _misfit(self, error: Exception) -> Remedy | None:
        """Checkpointing a model that we do not know can trip over an operation in place, or over another path."""
        remedy = next((each for each in self.remedies.stack.engaged if isinstance(each, Checkpointing)), None)
        is_first = remedy and not remedy.has_worked and isinstance(error, RuntimeError) and not is_oom(error)
        return remedy if is_first or isinstance(error, CheckpointError) else None

    def _try_again(self, attempts: _Attempts, again: Call) -> Any:
        attempts.before = self._plugin.guarded(
            lambda: ModuleFingerprint(self._loop.model, self._loop.held_beside_model())
        )
        with Patches() as patches:
            if self.replay.has_earlier_batches or any(failure.phase != "forward" for failure in attempts.failures):
                self._plugin.wrap(Stage.BACKWARD, attempts.outside.watching(), patches)
            return again()

    def _make_room(self, attempts: _Attempts, error: Exception, phase: str, rewind: Rewind) -> bool:
        remedies, misfit = self.remedies, self._misfit(error)
        failure = self._plugin.failure_of(error, _phase_of(error, phase), self.replay.elements)
        if rescues := self._plugin.find(Rescues):
            rescues.before_replay()
            remedies.stack.obstacles |= {"retry-operator": rescues.obstacle or "it could not make enough room"}
        self.left_changed = self._written(attempts.before, failure) if attempts.before else []
        if misfit:
            remedies.stack.drop(misfit)
            failure = attempts.failures[-1] if attempts.failures else failure
        if attempts.failures or not misfit:
            attempts.failures.append(failure)
        remedies.disturb()
        if obstacle := rewind(error) or self._barred_as_inexact():
            remedies.stack.obstacles = {"replay": obstacle}
            return False
        return self._apply_remedy(attempts, failure)

    def _apply_remedy(self, attempts: _Attempts, failure: Failure) -> bool:
        """Reclaiming alone is tried first, unless it has been shown not to last."""
        freed, step, last = self._reclaim(attempts, failure), self._loop.steps.number or 0, self._last_failure_step
        self._last_failure_step, has_reclaimed, remedy = step, None in attempts.tried, None
        recurs = last is not None and step - last <= _RECURRENCE and freed.garbage < (failure.requested or 1)
        if recurs or has_reclaimed:
            if self.remedies.streaming.make_room(failure):
                self._reclaim(attempts, failure, has_run=False)
                return True
            if (remedy := self.remedies.apply_next(failure)) is None and has_reclaimed:
                return False
            self._reclaim(attempts, failure, has_run=False)
        if not attempts.tried:
            attempts.freed = freed
        attempts.tried.append(remedy)
        return True

    def _reclaim(self, attempts: _Attempts, failure: Failure, has_run: bool = True) -> Reclaimed:
        """A full collection is slow. It is made again only if an attempt has left more in use than the last one."""
        gauges = self._plugin.gauges
        may_be_garbage = failure.on_host or attempts.in_use is None or gauges.used() > attempts.in_use
        freed = gauges.reclaim(collect=has_run and may_be_garbage)
        attempts.in_use = gauges.used()
        return freed

    def _barred_as_inexact(self) -> str | None:
        cause = self.replay.why_inexact
        return f"exact=True forbids it, since {cause}" if cause and self._plugin.settings.exact else None

    def _written(self, before: ModuleFingerprint, failure: Failure) -> list[str]:
        is_updated = failure.phase == "optimizer" or self.replay.stepped_inside
        return before.changed_tensors(self._loop.steps.buffers, trained_too=not is_updated)

    def _why_inexact(self, attempts: _Attempts, before: ModuleFingerprint, failure: Failure) -> str | None:
        """What the replay has changed, the attempt that failed may have changed too."""
        if self.remedies.split in self.remedies.stack.engaged:
            return "a split batch rounds differently and draws other dropout masks"
        if inexact := next((each for each in self.remedies.stack.engaged if not each.exact), None):
            return f"{inexact.label} rounds differently"
        if self.replay.why_inexact:
            return self.replay.why_inexact
        if lost := self._written(before, failure):
            return f"the forward pass writes to {listed(lost)}, which a replay does not put back"
        if kernels.silent_failures(self._plugin.run.allocator, [self._loop.model]):
            return kernels.CHANGED
        return _DOUBLED if attempts.outside.any_was_left else None

    def _limits_of_exactness(self, before: ModuleFingerprint, failure: Failure) -> str:
        effect = " ".join(filter(None, (remedy.caveat() for remedy in self.remedies.stack.engaged))) or UNAFFECTED
        if code := self._loop.user_code.in_micro_batch():
            effect += f" Whatever else {code} changes, such as an EMA, was changed again."
        kept = sorted(before.changed_values(self._loop.steps.buffers.rewound)) + before.changed_beside_model()
        if kept and failure.phase != "optimizer":
            effect += f" That is, unless they depend on {listed(kept)}, which was not rewound."
        return effect

    def _report(self, attempts: _Attempts) -> None:
        plugin, failures, engaged = self._plugin, attempts.failures, self.remedies.stack.engaged
        rescues = plugin.find(Rescues)
        rescue = rescues and rescues.take()
        if not (self._repeats.speaks() or any(attempts.tried)) or attempts.before is None:
            return
        # After the cache was cleared, an error tells real use from fragmentation better than the first one did.
        first = next(failure for failure in reversed(failures[:2]) if failure.phase == failures[0].phase)
        message, cause = plugin.what_happened(first), self._why_inexact(attempts, attempts.before, first)
        effect = f"This is inexact: {cause}." if cause else self._limits_of_exactness(attempts.before, first)
        if self.remedies.streaming in attempts.tried:
            action = f"{STREAMED} {effect}"
            plugin.report("offload-fallback", message, action, corrected=True, streamed=True, exact=not cause)
        remedies = {remedy.switch: remedy.describe() for remedy in engaged}
        if offloaded := rescue and rescue.offloaded:
            remedies.setdefault("offload-activations", f"{size(offloaded)} of activations on the host")
        means = " and ".join(remedies.values()) or "the memory that was reclaimed"
        report_recovery(
            plugin,
            first,
            f"{'Repeated the update' if first.phase == 'optimizer' else 'Replayed the step'} with {means}. {effect}",
            parts=max(self.remedies.split.parts, 2),
            remedies=list(remedies) or ["reclaim"],
            exact=not cause,
            attempts=len(failures) + 1,
            occurrences=self._repeats.count,
            **attempts.freed.evidence(),
        )


def functions_of(error: BaseException) -> set[str]:
    return {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}


def _phase_of(error: BaseException, otherwise: str) -> str:
    """A retry of the clipping runs all micro-batches again."""
    functions = functions_of(error)
    return "backward" if "backward" in functions else "forward" if "run_all" in functions else otherwise
