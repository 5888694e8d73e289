"""When nothing helps: says what holds the memory, saves the last whole step, and does not leave other ranks waiting."""

from collections.abc import Iterable
from typing import Any

import torch

from observatory.core.oom import is_oom
from observatory.core.patching import Call
from observatory.core.text import describe, listed, size
from observatory.distributed import ranks
from observatory.distributed.releasing import release_other_ranks
from observatory.engine.order import Stage
from observatory.memory.emergency import emergency_folder
from observatory.memory.failure import Failure
from observatory.memory.plugin import MemoryPlugin, noted_failure
from observatory.memory.remedies.optimizer_state import tensors_of
from observatory.memory.state import EvaluationRetry, StepRecovery
from observatory.memory.step_retry import StepRetry
from observatory.probes.shards import local_part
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
        failure = noted_failure(error) or self.failure_of(error, "other")
        noted_failure(error)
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

    def _explain(self, failure: Failure) -> None:
        strategy, holders = self.loop.strategy, self._holders(failure)
        held = ", ".join(f"{name.replace('_', ' ')} {size(amount)}" for name, amount in holders.items())
        evidence: dict[str, Any] = {f"{name}_bytes": amount for name, amount in holders.items()}
        self.report(
            "oom-fatal",
            f"{f'Rank {strategy.rank}: ' * (not strategy.is_alone)}{self.what_happened(failure)} Held by: {held}.",
            f"{self._why_not(failure)} {self._save_last_step()}".strip(),
            advice=self._what_would_fit(failure, holders),
            phase=failure.phase,
            rank=strategy.rank,
            requested_bytes=failure.requested,
            capacity_bytes=None if failure.on_host or not failure.memory else failure.memory.capacity,
            fragmented=failure.is_fragmentation,
            **evidence,
        )

    def _holders(self, failure: Failure) -> dict[str, int]:
        model, allocator = self.loop.model, self.run.allocator
        optimizer, weights = self.loop.torch_optimizer, list(model.parameters())

        def here(tensors: Iterable[torch.Tensor | None]) -> int:
            present = (local_part(tensor) for tensor in tensors if tensor is not None)
            return sum(t.numel() * t.itemsize for t in present if t.is_cpu == failure.on_host and not t.is_meta)

        holders = {
            "weights": here([*weights, *model.buffers()]),
            "gradients": failure.gradients if not failure.on_host or not allocator else 0,
            "optimizer_state": here(tensors_of(optimizer)) if hasattr(optimizer, "state") else 0,
        }
        if failure.memory and allocator and not failure.on_host:
            holders["activations"] = max(failure.memory.allocated - sum(holders.values()), 0)
            if failure.memory.reserved is not None:
                holders["cache"] = max(failure.memory.reserved - failure.memory.allocated, 0)
            if (others := allocator.held_by_others()) is not None:
                holders["other_processes"] = others
        return holders

    def _why_not(self, failure: Failure) -> str:
        if failure.phase == "evaluate":
            evaluation = self.find(EvaluationRetry)
            return f"No remedy is left: {evaluation.obstacle}." if evaluation and evaluation.obstacle else ""
        recovery = self.find(StepRecovery)
        if recovery and recovery.obstacle:
            return f"The step was not replayed, because {recovery.obstacle}."
        if not (recovery and recovery.retry) or failure.phase in ("other", "data"):
            return "It struck where no retry can reach."
        obstacles = recovery.retry.remedies.stack.obstacles
        reasons = "; ".join(f"{switch}: {reason}" for switch, reason in obstacles.items())
        return f"No remedy is left ({reasons})." if reasons else "No remedy is left."

    def _what_would_fit(self, failure: Failure, holders: dict[str, int]) -> str:
        capacity = failure.memory and failure.memory.capacity
        if failure.on_host or capacity is None or failure.phase == "evaluate" or failure.is_fragmentation:
            return self.advice_for(failure)
        trained = sum(w.numel() * w.itemsize for w in self.loop.model.parameters() if w.requires_grad)
        fixed = holders["weights"] + (holders["gradients"] if self.loop.strategy.is_sharded else trained)
        if fixed >= capacity:
            return (
                f"No batch size fits: weights and gradients alone take {size(fixed)}, {size(fixed - capacity)} too "
                "much. Train fewer parameters, as with LoRA, load in bfloat16, or use a larger device."
            )
        room = capacity - fixed - holders["optimizer_state"]
        wanted = holders["activations"] + (failure.requested or 0)
        return self.advice_for(failure, max(2, -(-2 * wanted // max(room, 1))))

    def _save_last_step(self) -> str:
        if not (self.steps.has_started and self.steps.tracker.updates and self.settings.allows("last-checkpoint")):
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
