"""Names what the count of batches shows and no correction can undo."""

import math

from observatory.compat import transformers as compat
from observatory.core.text import counted
from observatory.integrations.transformers.plugin import TrainerPlugin
from observatory.integrations.transformers.steps.step_plan import StepPlan


class Audit(TrainerPlugin):
    title = "Checking the step count"
    checks = "step count"

    def on_attach(self) -> None:
        self._batch_size: int | None = None
        self._cut_short = False

    def on_train_start(self) -> None:
        trainer, before = self.trainer, self._batch_size
        self._batch_size, self._first_step = compat.batch_size(trainer), trainer.state.global_step
        self._lost_earlier = self._steps_lost_earlier()
        if not self.steps.is_restart:
            self._cut_short = False
            return
        kept = self.steps.earlier_updates
        total = kept + trainer.state.max_steps
        self.report(
            "batch-size-restart",
            f"auto_find_batch_size lowered the batch from {before} to {self._batch_size} and restarted the step "
            f"counter and the schedule. The weights keep the {counted(kept, 'update')} made so far, so the run ends "
            f"with {total} updates where Trainer shows {trainer.state.max_steps}.",
            "Observatory's count of steps includes them.",
            step=kept + 1,
            severity=None if kept else "info",
            updates_kept=kept,
            true_total=total,
            batch_size=self._batch_size,
        )

    def _steps_lost_earlier(self) -> int:
        """Before the checkpoint, as when a callback cut an epoch short."""
        tracker, plan = self.steps.tracker, self.find(StepPlan)
        position, updates_for = tracker.position, tracker.config.updates_for
        due = position.epoch * updates_for(tracker.promised or 0) + updates_for(position.batches)
        return max(due + (plan.schedule_offset if plan else 0) - self._first_step, 0)

    def on_epoch_end(self) -> None:
        control, tracker = self.trainer.control, self.steps.tracker
        self._cut_short |= control.should_epoch_stop
        promised = tracker.promised_in_epoch
        if promised is None or self.loop.plan is None:
            return
        if tracker.exhausted and tracker.fetched < promised and self.first_time("length"):
            self._name_overstated(promised)
        elif tracker.fetched >= promised + (not self.loop.has_more_batches) and self.first_time("length"):
            self.report(
                "dataset-length-wrong",
                f"__len__ promises {counted(promised, 'batch', 'batches')}, but the data goes on. Each epoch is cut "
                f"there, so the rest is never trained on, and the schedule of {self.trainer.state.max_steps} steps "
                "is too short for whole epochs.",
                "The run goes on with epochs of the promised length.",
                promised_batches=promised,
                planned_steps=self.trainer.state.max_steps,
            )

    def on_train_end(self) -> None:
        trainer, tracker = self.trainer, self.steps.tracker
        step, planned = self._first_step + tracker.updates, trainer.state.max_steps
        # The loop also sets the stop flag itself, on an epoch without a batch.
        was_empty = not tracker.fetched
        asked = self._cut_short or (trainer.control.should_training_stop and not was_empty)
        plan = self.find(StepPlan)
        is_pruned = compat.REPORT_TO_SEARCH in compat.running_methods(trainer)  # a search ends a trial from there
        asked = asked or is_pruned or (plan and plan.has_stopped_early)
        if step > max(planned, self._first_step) or (step + self._lost_earlier < planned and not asked):
            cause = " An epoch was empty: can the data be read more than once?" if was_empty else ""
            self.report(
                "steps-off-plan",
                f"The run ended after step {step} of {planned}, and no callback had stopped it.{cause}",
                "The model is not trained as the arguments promise.",
                steps=step,
                planned_steps=planned,
            )

    def _name_overstated(self, promised: int) -> None:
        state, tracker = self.trainer.state, self.steps.tracker
        epochs_left = math.ceil(state.num_train_epochs) - tracker.position.epoch - 1
        last = min(state.global_step + epochs_left * tracker.config.updates_for(tracker.fetched), state.max_steps)
        if last < state.max_steps:
            effect = f"The run will end at step {last} of {state.max_steps}, {last / state.max_steps:.0%} of the way "
            effect += "through its learning-rate schedule."
        else:
            effect = f"The schedule's {state.max_steps} steps will be reached, in more epochs than planned."
        self.report(
            "dataset-length-wrong",
            f"__len__ promises {counted(promised, 'batch', 'batches')}, but the epoch had {tracker.fetched}. {effect}",
            "The run goes on with the epochs as they are.",
            promised_batches=promised,
            real_batches=tracker.fetched,
            planned_steps=state.max_steps,
            expected_steps=last,
        )
