"""Keeps non-finite gradients out of the weights. Ranks decide alike, because they judge the reduced gradients."""

import math
from collections import deque
from typing import Any

import torch

from observatory.core.errors import NonFiniteError
from observatory.core.findings import Repeats
from observatory.core.oom import is_oom
from observatory.core.patching import Call
from observatory.integrations.transformers import adapter, user_code
from observatory.integrations.transformers.part import Part
from observatory.integrations.transformers.step_hooks import StepHooks
from observatory.probes.extremes import is_finite
from observatory.probes.scalars import LateFlag, local
from observatory.probes.shards import own_part

_SWITCH = "skip-update"
# An fp16 scaler halves its scale at each skip. After this many, the scale is not the cause.
_SCALER_PATIENCE = 30
_RANK_LAG = 2


class GradientGuard(Part):
    title = "The gradient guard"
    checks = "gradients"
    depth = 30

    def begin(self) -> None:
        trainer = self.trainer
        self._flags: deque[tuple[int, LateFlag]] = deque()
        self._in_a_row = 0
        self._repeats = Repeats()
        self._alone = trainer.args.world_size == 1
        self._sharded = adapter.is_sharded(trainer)
        self._scaled = adapter.uses_scaler(trainer)
        self._may_skip = self._skips = self.settings.allows(_SWITCH) and not self._scaled
        self._cleaner: str | None = None  # the user's code in the optimizer's step, which may clean the gradients
        self._has_diverged = self._fails_trial = False
        self._active = adapter.step_owner(trainer) is None
        if trainer.is_deepspeed_enabled:
            self._unavailable("Skipping a non-finite update is left to DeepSpeed, which does not in every set-up.")
        elif not self._active:
            self._out_of_reach(f"{adapter.step_owner(trainer)} applies the update")
        self._edited_after_clipping = False
        self.session.stop_telling(self, "boundary")

    def hook_optimizer(self) -> None:
        trainer = self.trainer
        if trainer.is_deepspeed_enabled:
            self.optimizer_patches.wrap(trainer.optimizer, "step", self._after_deepspeed)
        if not self._active:
            return
        self._read_flags()  # the flags that the last one left
        self._optimizer = optimizer = adapter.torch_optimizer(trainer)
        is_adam = isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)
        self._may_take_flag = is_adam and trainer.args.device.type != "mps" and not self._sharded
        self.trusts_the_norm = False
        self.optimizer_patches.lend(StepHooks.on(self, "step"), guard=self)

    def expect_handler(self, event: str) -> None:
        if event == "on_pre_optimizer_step":
            self._edited_after_clipping, self.trusts_the_norm = True, False

    def follow_layers(self) -> None:
        if self._active and self._may_skip and self.session.buffers.has_any:
            self.session.tell_at_every_step(self, "boundary")

    def boundary(self) -> None:
        if self.session.step:
            self.session.buffers.capture(self.session.step)

    def finish(self) -> None:
        self._read_flags()
        if self._fails_trial and self.trainer.hp_search_backend is not None:
            self.trainer.objective = (
                math.nan
            )  # as on stock: the weights from before it diverged must not win the search

    def _read_flags(self) -> None:
        while self._flags:
            step, flag = self._flags.popleft()
            self._judge(step, flag.read())

    def step(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Around the optimizer's step. While `trusts_the_norm`, a finite norm from clipping spares it."""
        verdict = self.session.guarded(self, self._inspect)
        if isinstance(verdict, torch.Tensor) and self._skips:
            told = vars(self._optimizer)
            told["found_inf"] = verdict
            try:
                return call(*args, **kwargs)
            finally:
                told.pop("found_inf", None)
        if verdict is True and self._skips:
            return None
        result = call(*args, **kwargs)
        if verdict is True and self._cleaner:  # only now do the weights show what has become of it
            self.session.guarded(self, self._judge, self.session.step or 0, True)
        return result

    def _after_deepspeed(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """It skips without a word in Trainer's log, and would do so to the end of the run."""
        self.session.guarded(self, self._note_its_skip)
        return call(*args, **kwargs)

    def _note_its_skip(self) -> None:
        if skipped := bool(self.trainer.optimizer.step_was_skipped):
            self.session.meter.work.add("skipped", 1)
        self._judge(self.session.step or 0, skipped)

    def _inspect(self) -> bool | torch.Tensor:
        """Whether the gradients are non-finite; as a tensor where that is not waited for."""
        step, meter = self.session.step or 0, self.session.meter
        self._cleaner = user_code.in_optimizer_step(self.trainer)
        self._skips = self._may_skip and not self._cleaner
        if is_late := self._can_answer_late():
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
        bad = (norm is None or not math.isfinite(norm.item())) and (self._sharded or not self._all_finite())
        if bad and (self._skips or self._scaled):
            meter.work.add("skipped", 1)
        if bad and self._skips:
            self.session.buffers.restore()
            self.session.buffers.had_all()  # which copies from now on those that it lacked
        if not (self._flags or (bad and self._cleaner)):
            self._judge(step, bad)
        is_last_word = norm is meter.grad_norm and not (is_late or self._edited_after_clipping)
        self.trusts_the_norm = is_last_word and not bad  # or the next good step must end the row of bad ones
        return bad

    def _can_answer_late(self) -> bool:
        """Where nothing is to be decided, or the optimizer can be told on the device. Its groups may change."""
        if self.session.run.timeline.device is None:
            return False
        return not self._skips or (self._may_take_flag and all(g.get("fused") for g in self._optimizer.param_groups))

    def _flag(self, step: int, norm: torch.Tensor) -> torch.Tensor:
        bad = (norm - norm).ne_(0).float().reshape(())  # two kernels, where isfinite() takes six
        flag = LateFlag(bad)
        if self._skips and self.session.buffers.has_any:
            self.session.buffers.restore_where(bad)
        if self._skips or self._scaled:
            self.session.meter.work.add("skipped", flag.value)
        self._flags.append((step, flag))
        return bad

    def _read_earlier_flags(self, now: int) -> None:
        """Ranks must all stop at one step, so they read at a fixed distance, by which the answer has long arrived."""
        while self._flags and (self._flags[0][1].arrived() if self._alone else now - self._flags[0][0] >= _RANK_LAG):
            step, flag = self._flags.popleft()
            self._judge(step, flag.read())

    def _norm(self) -> torch.Tensor | None:
        meter = self.session.meter
        clipped = local(meter.grad_norm)
        if self._sharded:
            if clipped is None:
                self._out_of_reach("the gradients are sharded and Trainer does not clip them; set max_grad_norm")
            return clipped
        if clipped is not None and not self._edited_after_clipping:
            return clipped
        gradients = self._gradients()
        if not gradients:
            return None
        norms: list[torch.Tensor] = []
        for kind in dict.fromkeys(gradient.dtype for gradient in gradients):
            alike = [gradient for gradient in gradients if gradient.dtype == kind]
            norms += torch._foreach_norm(alike, 2, dtype=torch.float32 if kind.itemsize < 4 else None)
        norm: torch.Tensor = torch.linalg.vector_norm(
            torch.stack([part.to(self.trainer.args.device) for part in norms])
        )
        if meter.grad_norm is None and not self._scaled:
            meter.grad_norm = norm
        return norm

    def _gradients(self) -> list[torch.Tensor]:
        gradients = (parameter.grad for parameter in adapter.optimized_parameters(self.trainer))
        return [g._values() if g.is_sparse else g for g in gradients if g is not None and g.numel()]

    def _all_finite(self) -> bool:
        """A norm can overflow although every element is finite. On the host, since the device may be full."""
        return all(bool(gradient.cpu().isfinite().all()) for gradient in self._gradients())

    def _judge(self, step: int, bad: bool) -> None:
        self._in_a_row = self._in_a_row + 1 if bad else 0
        if bad and not self._scaled and self._repeats.speaks():
            was_cleaned = self._was_cleaned()
            self.say(
                "nonfinite-gradients",
                "The gradients were NaN or infinite.",
                self._what_was_done(step, was_cleaned),
                step=step,
                severity="info" if was_cleaned else None,
                corrected=bool(self._skips or self.trainer.is_deepspeed_enabled),
                occurrences=self._repeats.count,
            )
        limit = self.settings.max_skips + self._scaled * _SCALER_PATIENCE
        if bad and not (self._in_a_row % limit or self._has_diverged or self._was_cleaned()):
            self._diverged(step)

    def _was_cleaned(self) -> bool:
        if not self._cleaner or self._scaled:
            return False
        return all(is_finite(own_part(weight)) for weight in adapter.optimized_parameters(self.trainer))

    def _what_was_done(self, step: int, was_cleaned: bool) -> str:
        if self._cleaner and self._may_skip:
            outcome = "The weights have stayed finite." if was_cleaned else "They have reached the weights."
            return f"The update was not skipped, since {self._cleaner} may clean the gradients. {outcome}"
        if self.trainer.is_deepspeed_enabled:
            return "DeepSpeed skipped the update."
        if self._skips and not self.session.buffers.had_all():
            return "The update was skipped, but a buffer that the model changes could not be restored."
        if self._skips and self.session.buffers.may_have_missed(self.trainer.model, step):
            return "The update was skipped. A buffer of which there was no copy yet may hold what that step wrote."
        if self._skips:
            return "The update was skipped: weights, optimizer state and buffers are as before it."
        return self.settings.why_not(_SWITCH)

    def _diverged(self, step: int) -> None:
        trainer, self._has_diverged = self.trainer, True
        first = step - self._in_a_row + 1
        message = f"The gradients were NaN or infinite in {self._in_a_row} steps in a row, from step {first}."
        action, raises = "The run was stopped. None of those updates was applied.", False
        if not self.settings.allows(_SWITCH):
            action = self.settings.why_not(_SWITCH)
        elif self._cleaner and not self._scaled:
            action = f"{self._cleaner} has let them into the weights. The run goes on, as on stock."
        elif adapter.is_in_search(trainer):
            action += " The search goes on."
            trainer.control.should_training_stop = self._fails_trial = True
        elif trainer.args.load_best_model_at_end and trainer.state.best_metric is not None:
            action += " Trainer goes on to load the best model."
            trainer.control.should_training_stop = True
        else:
            raises = True
        self.say("training-diverged", message, action, step=step, steps=self._in_a_row)
        if raises:
            raise NonFiniteError(
                f"{message} {action} Lower learning_rate or look for bad rows; to try for longer, raise max_skips."
            )

    def _out_of_reach(self, cause: str) -> None:
        self._unavailable(f"Non-finite gradients cannot be seen, because {cause}.")

    def _unavailable(self, message: str) -> None:
        if self.first_time("reach"):
            self.say(
                "correction-unavailable",
                message,
                "A non-finite loss is still named.",
                severity="info",
                advice="Nothing needs to change.",
                unchecked=self.checks,
            )
