"""When nothing helps: says what holds the memory, saves the last whole step, and does not leave other ranks waiting."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from observatory.core.oom import is_oom
from observatory.core.patching import Call
from observatory.core.text import describe, listed, size
from observatory.distributed import ranks
from observatory.distributed.releasing import release_other_ranks
from observatory.integrations.transformers import adapter
from observatory.integrations.transformers.memory.emergency import EmergencyCheckpoint
from observatory.integrations.transformers.memory.evaluation import EvaluationRecovery
from observatory.integrations.transformers.memory.recovery import OomRecovery
from observatory.integrations.transformers.memory.scene import MemoryPart, noted_failure
from observatory.integrations.transformers.memory.window import Window
from observatory.memory.failure import Failure
from observatory.memory.remedies.optimizer_state import tensors_of
from observatory.probes.shards import own_part


class FatalOom(MemoryPart):
    title = "Explaining an out-of-memory error"
    depth = 45
    in_evaluation = True

    def attach(self) -> None:
        self._saved_step: int | None = None

    def begin(self) -> None:
        self.loop_patches.wrap(self.trainer.callback_handler, "on_save", self._saved)

    def _saved(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._saved_step = self.trainer.state.global_step
        return call(*args, **kwargs)

    def fail(self, error: BaseException) -> None:
        key, args = f"oom/{self.session.run.info.id}", self.trainer.args
        if not is_oom(error):
            noted_failure(error)
            if args.world_size > 1 and (rank := ranks.briefly(lambda: ranks.look_up(key))):
                message = f"Rank {rank} ran out of memory and could not recover."
                self.say(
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
        if args.world_size > 1:
            ranks.briefly(lambda: ranks.agree(key, str(args.process_index)))
        try:
            self._explain(failure)
        finally:
            if args.world_size > 1:
                self._release_other_ranks()

    def _release_other_ranks(self) -> None:
        """The finding is written first: an abort can block, and the launcher kills all ranks once one has ended."""
        self.session.run.flush()
        release_other_ranks()

    def _explain(self, failure: Failure) -> None:
        args, holders = self.trainer.args, self._holders(failure)
        held = ", ".join(f"{name.replace('_', ' ')} {size(amount)}" for name, amount in holders.items())
        evidence: dict[str, Any] = {f"{name}_bytes": amount for name, amount in holders.items()}
        self.say(
            "oom-fatal",
            f"{f'Rank {args.process_index}: ' * (args.world_size > 1)}{self.what_happened(failure)} Held by: {held}.",
            f"{self._why_not(failure)} {self._save_last_step()}".strip(),
            advice=self._what_would_fit(failure, holders),
            phase=failure.phase,
            rank=args.process_index,
            requested_bytes=failure.requested,
            capacity_bytes=None if failure.on_host or not failure.memory else failure.memory.capacity,
            fragmented=failure.is_fragmentation,
            **evidence,
        )

    def _holders(self, failure: Failure) -> dict[str, int]:
        trainer, allocator = self.trainer, self.session.run.allocator
        optimizer, weights = adapter.torch_optimizer(trainer), list(trainer.model.parameters())

        def here(tensors: Iterable[torch.Tensor | None]) -> int:
            present = (own_part(tensor) for tensor in tensors if tensor is not None)
            return sum(t.numel() * t.itemsize for t in present if t.is_cpu == failure.on_host and not t.is_meta)

        holders = {
            "weights": here([*weights, *trainer.model.buffers()]),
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
            evaluation = self.session.part(EvaluationRecovery)
            return f"No remedy is left: {evaluation.obstacle}." if evaluation and evaluation.obstacle else ""
        recovery = self.session.part(OomRecovery)
        if recovery and recovery.obstacle:
            return f"The step was not replayed, because {recovery.obstacle}."
        if recovery is None or failure.phase in ("other", "data"):
            return "It struck where no retry can reach."
        reasons = "; ".join(f"{switch}: {reason}" for switch, reason in recovery.ladder.obstacles.items())
        return f"No remedy is left ({reasons})." if reasons else "No remedy is left."

    def _what_would_fit(self, failure: Failure, holders: dict[str, int]) -> str:
        capacity = failure.memory and failure.memory.capacity
        if failure.on_host or capacity is None or failure.phase == "evaluate" or failure.is_fragmentation:
            return self.advice_for(failure)
        trained = sum(w.numel() * w.itemsize for w in self.trainer.model.parameters() if w.requires_grad)
        fixed = holders["weights"] + (holders["gradients"] if adapter.is_sharded(self.trainer) else trained)
        if fixed >= capacity:
            return (
                f"No batch size fits: weights and gradients alone take {size(fixed)}, {size(fixed - capacity)} too "
                "much. Train fewer parameters, as with LoRA, load in bfloat16, or use a larger device."
            )
        room = capacity - fixed - holders["optimizer_state"]
        wanted = holders["activations"] + (failure.requested or 0)
        return self.advice_for(failure, max(2, -(-2 * wanted // max(room, 1))))

    def _save_last_step(self) -> str:
        trainer, recovery = self.trainer, self.session.part(OomRecovery)
        if not self.session.began or not self.session.ledger.updates or not self.settings.allows("last-checkpoint"):
            return ""
        step = trainer.state.global_step
        folder = Path(trainer._get_output_dir(self.session.loop and self.session.loop.trial)) / f"checkpoint-{step}"
        in_window = self.session.in_step
        if trainer.args.world_size > 1:
            return "The other ranks are told to stop. One rank cannot save a checkpoint alone."
        if in_window and (not recovery or not recovery.update or recovery.update.is_half_applied):
            return "No checkpoint was saved, since the weights may hold part of an update."
        if (folder / "trainer_state.json").exists() and self._saved_step == step:
            return f"Resume from {folder}."
        how = "whole"
        try:
            if in_window and recovery and recovery.window:
                if recovery.window.rewind():
                    return "No checkpoint was saved, since the weights may hold part of an update."
                recovery.window.before_fetch.restore()
                how = self._how_whole(recovery.window, recovery.retries.left_changed)
            self.reclaim()
            checkpoint = EmergencyCheckpoint(self, step)
            checkpoint.save()
        except Exception as error:
            return f"Saving a checkpoint failed too ({describe(error)})."
        return f"Step {step} was saved {how}: resume from {checkpoint.folder}."

    def _how_whole(self, window: Window, left_changed: list[str]) -> str:
        if window.has_gradient_hooks:
            return "with what gradient hooks had changed in the failed step"
        buffers = self.session.buffers
        if (
            left_changed
            or not buffers.had_all()
            or buffers.may_have_missed(self.trainer.model, self.session.meter.step)
        ):
            return f"with {listed(left_changed) or 'a buffer'} as the failed step had left it"
        if "on_step_begin" in self.session.changes.handled:
            return "whole, unless a callback changes the model in on_step_begin, which had run for the next"
        return "whole"
