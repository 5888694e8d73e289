"""Names what the ledger shows and no correction can undo."""

import math

from observatory.core.text import counted
from observatory.integrations.transformers import adapter
from observatory.integrations.transformers.accounting.bookmarking import Bookmarking
from observatory.integrations.transformers.accounting.resume import ExactResume
from observatory.integrations.transformers.bookkeeper import Bookkeeper
from observatory.integrations.transformers.part import Part


class Audit(Part):
    title = "Auditing the ledger"
    checks = "step count"
    depth = 90

    def attach(self) -> None:
        self._batch_size: int | None = None
        self._kept_updates = 0
        self._cut_short = False

    def begin(self) -> None:
        trainer, before = self.trainer, self._batch_size
        self._batch_size, self._first_step = trainer._train_batch_size, trainer.state.global_step
        self._lost_earlier = self._steps_lost_earlier()
        if not self.session.is_restart:
            self._cut_short = False
            return
        kept = self._kept_updates = self.session.earlier_updates
        total = kept + trainer.state.max_steps
        self.say(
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
        ledger, bookmarks = self.session.ledger, self.session.part(Bookmarking)
        position, updates_for = ledger.position, ledger.shape.updates_for
        due = position.epoch * updates_for(ledger.promised or 0) + updates_for(position.batches)
        return max(due + (bookmarks.schedule_offset if bookmarks else 0) - self._first_step, 0)

    def end_pass(self) -> None:
        control, ledger = self.trainer.control, self.session.ledger
        self._cut_short |= control.should_epoch_stop
        promised, bookkeeper = ledger.promised_in_pass, self.session.part(Bookkeeper)
        if promised is None or self.session.loop is None or bookkeeper is None:
            return
        if ledger.exhausted and ledger.fetched < promised and self.first_time("length"):
            self._name_overstated(promised)
        elif ledger.fetched >= promised + (not bookkeeper.more_to_come()) and self.first_time("length"):
            self.say(
                "dataset-length-wrong",
                f"__len__ promises {counted(promised, 'batch', 'batches')}, but the data goes on. Each epoch is cut "
                f"there, so the rest is never trained on, and the schedule of {self.trainer.state.max_steps} steps "
                "is too short for whole passes.",
                "The run goes on with epochs of the promised length.",
                promised_batches=promised,
                planned_steps=self.trainer.state.max_steps,
            )

    def finish(self) -> None:
        trainer, ledger = self.trainer, self.session.ledger
        step, planned = self._first_step + ledger.updates, trainer.state.max_steps
        # The loop also sets the stop flag itself, on a pass without a batch.
        was_empty = not ledger.fetched and bool(self.session.part(Bookkeeper))
        asked = self._cut_short or (trainer.control.should_training_stop and not was_empty)
        resume = self.session.part(ExactResume)
        asked = asked or adapter.is_being_pruned(trainer) or (resume and resume.has_stopped_early)
        if step > max(planned, self._first_step) or (step + self._lost_earlier < planned and not asked):
            cause = " A pass over the data was empty: can it be read more than once?" if was_empty else ""
            self.say(
                "steps-off-plan",
                f"The run ended after step {step} of {planned}, and no callback had stopped it.{cause}",
                "The model is not trained as the arguments promise.",
                steps=step,
                planned_steps=planned,
            )

    def _name_overstated(self, promised: int) -> None:
        state, ledger = self.trainer.state, self.session.ledger
        passes_left = math.ceil(state.num_train_epochs) - ledger.position.epoch - 1
        last = min(state.global_step + passes_left * ledger.shape.updates_for(ledger.fetched), state.max_steps)
        if last < state.max_steps:
            effect = f"The run will end at step {last} of {state.max_steps}, {last / state.max_steps:.0%} of the way "
            effect += "through its learning-rate schedule."
        else:
            effect = f"The schedule's {state.max_steps} steps will be reached, in more passes than planned."
        self.say(
            "dataset-length-wrong",
            f"__len__ promises {counted(promised, 'batch', 'batches')}, but the pass had {ledger.fetched}. {effect}",
            "The run goes on with the passes as they are.",
            promised_batches=promised,
            real_batches=ledger.fetched,
            planned_steps=state.max_steps,
            expected_steps=last,
        )
