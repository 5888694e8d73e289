"""Keeps non-finite gradients out of the weights. Ranks decide alike, because they judge the reduced gradients."""

import math
from collections import deque
from typing import Any

import torch

from observatory.compat.torch import foreach_norm, sparse_values
from observatory.core.errors import NonFiniteError
from observatory.core.findings import Repeats
from observatory.core.oom import is_oom
from observatory.core.patching import Call
from observatory.engine.loop import optimized_parameters
from observatory.engine.order import Stage
from observatory.engine.training_plugin import TrainingPlugin
from observatory.guards.checks.nonfinite_origin import Causes
from observatory.probes.extremes import is_finite
from observatory.probes.scalars import AsyncFlag, local
from observatory.probes.shards import local_part

_SWITCH = "skip-update"
# An fp16 scaler halves its scale at each skip. After this many, the scale is not the cause.
_SCALER_PATIENCE = 30
_RANK_LAG = 2
# With fused=True these leave weights and state alone where `found_inf` is set. torch's other optimizers have no way to.
_TAKE_A_FLAG = (torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad, torch.optim.SGD)


def _is_to_make_momentum(optimizer: torch.optim.Optimizer) -> bool:
    """Fused SGD that is told to skip a group's first step keeps uninitialized memory as that group's momentum."""
    for group in optimizer.param_groups:
        if group.get("momentum"):
            first = next((weight for weight in group["params"] if weight.grad is not None), None)
            if first is not None and optimizer.state.get(first, {}).get("momentum_buffer") is None:
                return True
    return False


class GradientGuard(TrainingPlugin):
    title = "The gradient guard"
    checks = "gradients"

    def on_train_start(self) -> None:
        loop, self._strategy = self.loop, self.loop.strategy
        self._flags: deque[tuple[int, AsyncFlag]] = deque()
        self._in_a_row, self._repeats = 0, Repeats()
        self._follow_scaler()
        self._cleaner: str | None = None  # the user's code in the optimizer's step, which may clean the gradients
        self._has_diverged = self._needs_own_norm = False
        self._active = loop.step_owner is None
        if self._strategy.steps_in_backward:
            self._unavailable(
                f"Skipping a non-finite update is left to {loop.step_owner}, which does not in every set-up."
            )
        elif not self._active:
            self._out_of_reach(f"{loop.step_owner} applies the update")
        self.mute("on_step_start")

    def _follow_scaler(self) -> None:
        scaler = self.loop.scaler
        self._scaled = self._strategy.uses_scaler(scaler is not None and scaler.is_enabled())
        self._may_skip = self._skips = self.settings.allows(_SWITCH) and not self._scaled

    def on_optimizer_change(self) -> None:
        if self._strategy.steps_in_backward:
            self.wrap(Stage.OPTIMIZER_STEP, self._after_strategys_step, self.optimizer_patches)
        elif self._active:
            self._read_flags()  # those that the last one left
            self._follow_scaler()
            self._trusts_the_norm = False
            # The loop's norm then tells nothing sure of the gradients that the optimizer gets.
            self._needs_own_norm |= bool(self.loop.user_code.in_clipping()) or self._has_gradients_outside()
            self.wrap(Stage.OPTIMIZER_STEP, self._optimizer_step, self.optimizer_patches)

    def _has_gradients_outside(self) -> bool:
        inside = set(map(id, optimized_parameters(self.loop)))
        return any(weight.requires_grad and id(weight) not in inside for weight in self.loop.model.parameters())

    def on_user_callback(self, stage: Stage) -> None:
        if stage is Stage.PRE_OPTIMIZER_CALLBACKS:
            self._needs_own_norm, self._trusts_the_norm = True, False

    def on_model_change(self) -> None:
        if self._active and self._may_skip and self.steps.buffers.has_any:
            self.listen_at_every_step("on_step_start")

    def on_step_start(self) -> None:
        if self.steps.number:
            self.steps.buffers.capture(self.steps.number)

    def on_train_end(self) -> None:
        self._read_flags()

    def _read_flags(self) -> None:
        while self._flags:
            step, flag = self._flags.popleft()
            self._judge(step, flag.read())

    def _optimizer_step(self, call: Call) -> Any:
        norm = self.steps.meter.grad_norm
        if self._trusts_the_norm and type(norm) is torch.Tensor and math.isfinite(norm.item()):
            return call()
        verdict = self.guarded(self._inspect)
        if isinstance(verdict, torch.Tensor) and self._skips:
            told = vars(self.loop.torch_optimizer)
            told["found_inf"] = verdict
            try:
                return call()
            finally:
                told.pop("found_inf", None)
        if verdict is True and self._skips:
            return None
        result = call()
        if verdict is True and self._cleaner:  # only now do the weights show what has become of it
            self.guarded(self._judge, self.steps.number or 0, True)
        return result

    def _after_strategys_step(self, call: Call) -> Any:
        """It skips without a word in the loop's log, and would do so to the end of the run."""
        if skipped := self._strategy.has_skipped_update(self.loop.optimizer):
            self.steps.meter.work.add("skipped", 1)
        self._judge(self.steps.number or 0, skipped)
        return call()

    def _inspect(self) -> bool | torch.Tensor:
        """Whether the gradients are non-finite; as a tensor where that is not waited for."""
        step, meter = self.steps.number or 0, self.steps.meter
        self._cleaner = self.loop.user_code.in_optimizer_step()
        self._skips = self._may_skip and not self._cleaner
        can_be_late = self._can_answer_late()
        if is_late := can_be_late and not (self._skips and _is_to_make_momentum(self.loop.torch_optimizer)):
            self._read_earlier_flags(step)
        else:
            self._read_flags()
        try:
            norm = self._norm()
            if norm is None:
                return False
            if is_late and not norm.is_cpu:  # as torch's norm of no gradients is
                return self._flag(step, norm)
        except Exception as error:
            if not is_oom(error):
                raise
            norm = None
        bad = (norm is None or not math.isfinite(norm.item())) and (self._strategy.is_sharded or not self._all_finite())
        if bad and (self._skips or self._scaled):
            meter.work.add("skipped", 1)
        if bad and self._skips:
            self.steps.buffers.restore()
            self.steps.buffers.had_all()  # which copies from now on those that it lacked
        if not (self._flags or (bad and self._cleaner)):
            self._judge(step, bad)
        is_last_word = norm is meter.grad_norm and not (can_be_late or self._needs_own_norm)
        self._trusts_the_norm = is_last_word and not bad  # or the next good step must end the row of bad ones
        return bad

    def _can_answer_late(self) -> bool:
        """Where nothing is to be decided, or the optimizer can be told on the device. Its groups may change."""
        if self.run.timeline.device is None:
            return False
        optimizer = self.loop.torch_optimizer
        is_known = isinstance(optimizer, _TAKE_A_FLAG)
        may_take_flag = is_known and self.loop.device.type != "mps" and not self._strategy.is_sharded
        return not self._skips or (may_take_flag and all(group.get("fused") for group in optimizer.param_groups))

    def _flag(self, step: int, norm: torch.Tensor) -> torch.Tensor:
        bad = (norm - norm).ne_(0).float().reshape(())  # two kernels, where isfinite() takes six
        flag = AsyncFlag(bad)
        if self._skips and self.steps.buffers.has_any:
            self.steps.buffers.restore_where(bad)
        if self._skips or self._scaled:
            self.steps.meter.work.add("skipped", flag.value)
        self._flags.append((step, flag))
        return bad

    def _read_earlier_flags(self, now: int) -> None:
        """Ranks must all stop at one step, so they read at a fixed distance, by which the answer has long arrived."""
        while self._flags and (
            self._flags[0][1].arrived() if self._strategy.is_alone else now - self._flags[0][0] >= _RANK_LAG
        ):
            step, flag = self._flags.popleft()
            self._judge(step, flag.read())

    def _norm(self) -> torch.Tensor | None:
        meter = self.steps.meter
        clipped = local(meter.grad_norm)
        if self._strategy.is_sharded:
            if clipped is None:
                self._out_of_reach("the gradients are sharded and not clipped; clip them, as with max_grad_norm")
            return clipped
        if clipped is not None and not self._needs_own_norm:
            return clipped
        gradients = self._gradients()
        if not gradients:
            return None
        norms: list[torch.Tensor] = []
        for kind in dict.fromkeys(gradient.dtype for gradient in gradients):
            alike = [gradient for gradient in gradients if gradient.dtype == kind]
            norms += foreach_norm(alike, 2, torch.float32 if kind.itemsize < 4 else None)
        norm: torch.Tensor = torch.linalg.vector_norm(torch.stack([part.to(self.loop.device) for part in norms]))
        if meter.grad_norm is None and not self._scaled:
            meter.grad_norm = norm
        return norm

    def _gradients(self) -> list[torch.Tensor]:
        gradients = (parameter.grad for parameter in optimized_parameters(self.loop))
        return [sparse_values(g) if g.is_sparse else g for g in gradients if g is not None and g.numel()]

    def _all_finite(self) -> bool:
        """A norm can overflow although every element is finite. On the host, since the device may be full."""
        return all(bool(gradient.cpu().isfinite().all()) for gradient in self._gradients())

    def _judge(self, step: int, bad: bool) -> None:
        self._in_a_row = self._in_a_row + 1 if bad else 0
        if bad and not self._scaled and self._repeats.speaks():
            was_cleaned, causes = self._was_cleaned(), self.find(Causes)
            sentences, evidence = (causes and causes.of(step, self._skips)) or ("", {})
            self.report(
                "nonfinite-gradients",
                f"The gradients were NaN or infinite.{sentences}",
                self._what_was_done(step, was_cleaned),
                step=step,
                severity="info" if was_cleaned else None,
                corrected=bool(self._skips or self._strategy.steps_in_backward),
                occurrences=self._repeats.count,
                **evidence,
            )
        limit = self.settings.max_skips + self._scaled * _SCALER_PATIENCE
        if bad and not (self._in_a_row % limit or self._has_diverged or self._was_cleaned()):
            self._diverged(step)

    def _was_cleaned(self) -> bool:
        if not self._cleaner or self._scaled:
            return False
        return all(is_finite(local_part(weight)) for weight in optimized_parameters(self.loop))

    def _what_was_done(self, step: int, was_cleaned: bool) -> str:
        if self._cleaner and self._may_skip:
            outcome = "The weights have stayed finite." if was_cleaned else "They have reached the weights."
            return f"The update was not skipped, since {self._cleaner} may clean the gradients. {outcome}"
        if self._strategy.steps_in_backward:
            return f"{self._strategy.step_owner} skipped the update."
        if self._skips and not self.steps.buffers.had_all():
            return "The update was skipped, but a buffer that the model changes could not be restored."
        if self._skips and self.steps.buffers.may_have_missed(self.loop.model, step):
            return "The update was skipped. A buffer of which there was no copy yet may hold what that step wrote."
        if self._skips:
            return "The update was skipped: weights, optimizer state and buffers are as before it."
        return self.settings.why_not(_SWITCH)

    def _diverged(self, step: int) -> None:
        self._has_diverged = True
        first = step - self._in_a_row + 1
        message = f"The gradients were NaN or infinite in {self._in_a_row} steps in a row, from step {first}."
        action, raises = "The run was stopped. None of those updates was applied.", False
        if not self.settings.allows(_SWITCH):
            action = self.settings.why_not(_SWITCH)
        elif self._cleaner and not self._scaled:
            action = f"{self._cleaner} has let them into the weights. The run goes on."
        elif way_on := self.loop.stop_diverged():
            action = f"None of those updates was applied. {way_on}"
        else:
            raises = True
        self.report("training-diverged", message, action, step=step, steps=self._in_a_row)
        if raises:
            raise NonFiniteError(
                f"{message} {action} Lower the learning rate or look for bad rows; to try for longer, raise max_skips."
            )

    def _out_of_reach(self, cause: str) -> None:
        self._unavailable(f"Non-finite gradients cannot be seen, because {cause}.")

    def _unavailable(self, message: str) -> None:
        if self.first_time("reach"):
            self.report(
                "correction-unavailable",
                message,
                "A non-finite loss is still named.",
                severity="info",
                advice="Nothing needs to change.",
                unchecked=self.checks,
            )
