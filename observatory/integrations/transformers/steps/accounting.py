"""Holds Trainer's number of steps against the arguments, and corrects it with all that follows from it."""

from typing import Any

from observatory.compat import transformers as compat
from observatory.core.patching import Call
from observatory.integrations.transformers.plugin import TrainerPlugin
from observatory.integrations.transformers.steps import schedule
from observatory.integrations.transformers.steps.step_plan import StepPlan
from observatory.integrations.transformers.targets import TrainerStage


class StepAccounting(TrainerPlugin):
    title = "Step accounting"

    def on_attach(self) -> None:
        self._plan = self.share(StepPlan(self.settings))
        self._scheduled: int | None = None
        self._own_scheduler = self.trainer.lr_scheduler is not None and not compat.has_built_scheduler(self.trainer)
        if self.loop.strategy.steps_in_backward:
            self._plan.step_aside(f"{self.loop.step_owner} owns the step and the schedule", "Nothing needs to change.")
        self.wrap(TrainerStage.CREATE_SCHEDULER, self._create_scheduler)

    def on_train_start(self) -> None:
        self._plan.schedule_offset = 0
        if (trainers := self.loop.plan) is None:
            self._plan.step_aside("the training loop is not Trainer's own")
        elif (right := self._plan.right_total(self.trainer, trainers)) != trainers.max_steps:
            self._correct(trainers.max_steps, right)
        self._name_obstacle()

    def on_epoch_start(self) -> None:
        """Trainer's loop follows a callback's change of the accumulation, and our plan does not."""
        before, now = self.steps.tracker.config.accumulation, self.trainer.args.gradient_accumulation_steps
        if now != before:
            self._plan.step_aside(
                f"gradient_accumulation_steps was changed from {before} to {now} in mid-run",
                "Keep it as it is within a run, or resume from a checkpoint with the new value.",
            )
            self._name_obstacle()

    def on_step_end(self) -> None:
        state, tracker = self.trainer.state, self.steps.tracker
        if tracker.config.accumulation > 1:
            self.on_epoch_start()
        if self.loop.plan is None or tracker.epoch in (None, state.epoch) or not tracker.fetched:
            return
        if tracker.promised is None and self.first_time("epoch"):
            self.report(
                "epochs-miscounted",
                f"Trainer logs epoch {state.epoch:.2f} after {tracker.epoch:.2f} epochs of the stream.",
                "From here on the logged epoch counts those." if self._plan.corrects else self._plan.why_not(),
                corrected=self._plan.corrects,
                logged=state.epoch,
                passes=tracker.epoch,
            )
        if self._plan.corrects:
            state.epoch = tracker.epoch

    def _name_obstacle(self) -> None:
        if self._plan.obstacle and self.settings.mode == "fix" and self.first_time("obstacle"):
            self.report(
                "correction-unavailable",
                f"Steps, epochs and the resume position cannot be corrected, because {self._plan.obstacle}.",
                "They are left as Trainer has them. Measuring goes on, and any fault that is seen is named.",
                severity="info" if self.loop.strategy.steps_in_backward else None,
                advice=self._plan.advice,
                reason=self._plan.obstacle,
            )

    def _create_scheduler(self, call: Call, steps: int, /, *args: Any, **kwargs: Any) -> Any:
        if (trainers := compat.plan_of(self.trainer)) and steps == trainers.max_steps:
            right = self._plan.right_total(self.trainer, trainers)
            steps = self._scheduled = right if self._plan.corrects else steps
        return call(steps, *args, **kwargs)

    def _correct(self, planned: int, right: int) -> None:
        trainer, tracker, plan = self.trainer, self.steps.tracker, self._plan
        if plan.corrects and self._scheduled != right and not self._own_scheduler:
            if compat.has_built_scheduler(trainer):
                schedule.rebuild(trainer, right)
            else:
                plan.step_aside("the scheduler was built before the callback was first heard")
        if plan.corrects:
            schedule.set_length(trainer, right, last_step=right)
            action = f"The run takes {right} steps, and the schedule, the progress bar and all ratios follow."
            if self._own_scheduler:
                action = f"The run takes {right} steps. The scheduler is your own: it must be that long too."
        else:
            action = plan.why_not()
        self.report(
            "steps-miscounted",
            f"Trainer planned {planned} steps, but {trainer.args.num_train_epochs:g} epochs of {tracker.promised} "
            f"batches at gradient_accumulation_steps={tracker.config.accumulation} take {right}. It would stop early.",
            action,
            corrected=plan.corrects,
            planned_steps=planned,
            right_steps=right,
            batches_per_epoch=tracker.promised,
        )
