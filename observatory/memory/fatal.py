"""When nothing helps: says what holds the memory, saves the last whole step, and does not leave other ranks waiting."""

import sys
from dataclasses import replace
from typing import Any

from observatory.core.oom import is_oom
from observatory.core.patching import Call
from observatory.core.text import describe, listed, size
from observatory.distributed import ranks
from observatory.distributed.releasing import release_other_ranks
from observatory.engine.order import Stage
from observatory.memory.breakdown.advice import Advice
from observatory.memory.breakdown.explainer import Explainer
from observatory.memory.emergency import emergency_folder
from observatory.memory.failure import Failure
from observatory.memory.plugin import MemoryPlugin, noted_failure
from observatory.memory.rescues import Rescues
from observatory.memory.state import EvaluationRetry, StepRecovery
from observatory.memory.step_retry import StepRetry
from observatory.snapshots.snapshot import Snapshots

_HALF_APPLIED = "No checkpoint was saved, since the weights may hold part of an update."


class FatalOom(MemoryPlugin):
    title = "Explaining an out-of-memory error"
    in_evaluation = True

    def on_attach(self) -> None:
        self._saved_step: int | None = None

    def on_train_start(self) -> None:
        self.wrap(Stage.SAVE_CALLBACKS, self._saved, self.train_patches)

    def _saved(self, call: Call) -> Any:
        self._saved_step = self.loop.global_step
        return call()

    def on_exception(self, error: BaseException) -> None:
        key, strategy = f"oom/{self.run.info.id}", self.loop.strategy
        if not is_oom(error):
            noted_failure(error)
            if not strategy.is_alone and (rank := ranks.briefly(lambda: ranks.look_up(key))):
                message = f"Rank {rank} ran out of memory and could not recover."
                self.report(
                    "oom-fatal",
                    message,
                    "That ended this rank too.",
                    advice=f"See the finding of rank {rank}.",
                    rank=int(rank),
                )
                self._release_other_ranks()  # in a ring, most wait for a neighbour and not for the one that failed
            return
        failure = self._failure(error)
        if not strategy.is_alone:
            ranks.briefly(lambda: ranks.agree(key, str(strategy.rank)))
        try:
            self._explain(failure)
        finally:
            if not strategy.is_alone:
                self._release_other_ranks()

    def _release_other_ranks(self) -> None:
        """The finding is written first: an abort can block, and the launcher kills all ranks once one has ended."""
        self.run.flush()
        release_other_ranks()

    def _failure(self, error: BaseException) -> Failure:
        """A plugin that has tried to recover has noted it. Else the error's frames still show where it struck."""
        failure, explainer = noted_failure(error), self.find(Explainer)
        if failure and failure.breakdown:
            return failure
        handled = sys.exc_info()[1]  # a hand-written loop keeps only a copy, without the frames
        is_copy = error.__traceback__ is None and handled is not None and handled.args == error.args
        breakdown = explainer.measure(handled if is_copy else error) if explainer else None
        phase = (breakdown and breakdown.phase) or self.run.timeline.failed_in
        failure = failure or self.failure_of(error, phase or "other")
        noted_failure(error)
        return replace(failure, breakdown=breakdown)

    def _explain(self, failure: Failure) -> None:
        strategy, breakdown, explainer = self.loop.strategy, failure.breakdown, self.find(Explainer)
        advice = explainer.advise(failure) if explainer else Advice(self.advice_for(failure))
        sentences = (
            "" if strategy.is_alone else f"Rank {strategy.rank}:",
            self.what_happened(failure),
            str(breakdown or ""),
            f"Other processes and the driver hold {size(others)}." if (others := self._held_by_others(failure)) else "",
        )
        memory = None if failure.on_host else failure.memory
        self.report(
            "oom-fatal",
            " ".join(filter(None, sentences)),
            f"{self._why_not(failure)} {self._save_last_step()}".strip(),
            advice=advice.text,
            step=failure.step,
            phase=failure.phase,
            rank=strategy.rank,
            requested_bytes=failure.requested,
            capacity_bytes=memory and memory.capacity,
            fragmented=failure.is_fragmentation,
            cache_bytes=max(memory.reserved - memory.allocated, 0) if memory and memory.reserved else None,
            other_processes_bytes=others,
            **(breakdown.evidence() if breakdown else {}),
            **advice.evidence(),
        )

    def _held_by_others(self, failure: Failure) -> int | None:
        return self.run.allocator.held_by_others() if self.run.allocator and not failure.on_host else None

    def _why_not(self, failure: Failure) -> str:
        if failure.phase == "evaluate":
            evaluation = self.find(EvaluationRetry)
            return f"No remedy is left: {evaluation.obstacle}." if evaluation and evaluation.obstacle else ""
        recovery, rescues = self.find(StepRecovery), self.find(Rescues)
        if rescues and not recovery:  # a loop that has no replay
            if rescues.obstacle:
                return f"The operator was not retried: {rescues.obstacle}."
            if failure.step is None:  # operator retry has not seen it
                return "It was not retried: it struck in a step that was expected to fit, or outside any operator."
            return "Offloading activations did not make enough room."
        if recovery and recovery.obstacle:
            return f"The step was not replayed, because {recovery.obstacle}."
        if not (recovery and recovery.retry) or failure.phase in ("other", "data"):
            return "It struck where no retry can reach."
        obstacles = recovery.retry.remedies.stack.obstacles
        reasons = "; ".join(f"{switch}: {reason}" for switch, reason in obstacles.items())
        return f"No remedy is left ({reasons})." if reasons else "No remedy is left."

    def _save_last_step(self) -> str:
        if not (self.steps.has_started and self.steps.tracker.updates and self.settings.allows("last-checkpoint")):
            return ""
        if not self.loop.checkpoints.can_save:
            return ""
        if not self.loop.strategy.is_alone:
            return "The other ranks are told to stop. One rank cannot save a checkpoint alone."
        step, recovery = self.loop.global_step, self.find(StepRecovery) or StepRecovery()
        if self.steps.in_step and (not recovery.update or recovery.update.is_half_applied):
            return _HALF_APPLIED
        if self._saved_step == step and (saved := self.loop.checkpoints.folder(step)).exists():
            return f"Resume from {saved}."
        how = "whole"
        try:
            if self.steps.in_step and recovery.retry:
                if recovery.retry.replay.rewind():
                    return _HALF_APPLIED
                Snapshots(self.steps.random_at_start).restore()
                how = self._how_whole(recovery.retry)
            self.gauges.reclaim()
            self.loop.checkpoints.save(folder := emergency_folder(self.loop, step))
        except Exception as error:
            return f"Saving a checkpoint failed too ({describe(error)})."
        return f"Step {step} was saved {how}: resume from {folder}."

    def _how_whole(self, retry: StepRetry) -> str:
        left_changed = retry.left_changed
        if retry.replay.has_gradient_hooks:
            return "with what gradient hooks had changed in the failed step"
        buffers = self.steps.buffers
        if left_changed or not buffers.had_all() or buffers.may_have_missed(self.loop.model, self.steps.meter.step):
            return f"with {listed(left_changed) or 'a buffer'} as the failed step had left it"
        if retry.replay.has_start_callback:
            return "whole, unless a callback changes the model in on_step_begin, which had run for the next"
        return "whole"
