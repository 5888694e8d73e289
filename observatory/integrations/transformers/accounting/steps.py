"""Holds Trainer's number of steps against the arguments, and corrects it with all that follows from it."""

from typing import Any

from observatory.core import batch_config
from observatory.core.patching import Call
from observatory.integrations.transformers import adapter
from observatory.integrations.transformers.accounting import schedule
from observatory.integrations.transformers.accounting.loader import Loader
from observatory.integrations.transformers.bookkeeper import Bookkeeper
from observatory.integrations.transformers.part import Part


class StepAccounting(Part):
    title = "Step accounting"
    depth = 70

    def attach(self) -> None:
        self.obstacle: str | None = None  # what puts the corrections of this run out of reach
        self._advice: str | None = None  # on that, in place of the usual
        self.steered_pass: int | None = None  # which the loop takes from its start, and we from a checkpoint
        self._scheduled: int | None = None
        self._own_scheduler = self.trainer.lr_scheduler is not None and not self.trainer._created_lr_scheduler
        if self.trainer.is_deepspeed_enabled:
            self.step_aside("DeepSpeed owns the step and the schedule", "Nothing needs to change.")
        elif not self.session.part(Bookkeeper):
            self.step_aside("the batches cannot be counted")
        for name in ("create_scheduler", "create_optimizer_and_scheduler"):
            self.patches.wrap(self.trainer, name, self._create_scheduler, takes=1)

    @property
    def corrects(self) -> bool:
        return self.settings.allows("steps") and self.obstacle is None

    def why_not(self) -> str:
        if not self.settings.allows("steps"):
            return self.settings.why_not("steps")
        return f"Nothing was changed, because {self.obstacle}."

    def step_aside(self, obstacle: str, advice: str | None = None) -> None:
        if not self.obstacle:
            self.obstacle, self._advice = obstacle, advice

    def right_total(self, loop: adapter.Loop) -> int:
        args, batches = self.trainer.args, adapter.length(loop.train_dataloader)
        shape = adapter.shape_of(self.trainer, loop.train_dataloader)
        if args.max_steps > 0 or not batches:
            return loop.max_steps
        if (lengths := Loader(loop.train_dataloader).uneven_lengths) and len({*map(shape.updates_for, lengths)}) > 1:
            self.step_aside(
                "with even_batches=False an epoch has more updates on some ranks than on others",
                "Set max_steps, or leave even_batches on. Else the ranks can wait for each other for good.",
            )
        elif batch_config.is_rounded_down(loop.max_steps, shape, batches, args.num_train_epochs):
            return batch_config.promised_updates(shape, batches, args.num_train_epochs)
        return loop.max_steps

    def total(self, loop: adapter.Loop) -> int:
        """The length of the schedule that this run really gets."""
        return self.right_total(loop) if self.corrects else loop.max_steps

    def begin(self) -> None:
        loop = self.session.loop
        if loop is None:
            self.step_aside("the training loop is not Trainer's own")
        elif (right := self.right_total(loop)) != loop.max_steps:
            self._correct(loop, right)
        self._name_obstacle()

    def _name_obstacle(self) -> None:
        if self.obstacle and self.settings.mode == "fix" and self.first_time("obstacle"):
            self.say(
                "correction-unavailable",
                f"Steps, epochs and the resume position cannot be corrected, because {self.obstacle}.",
                "They are left as Trainer has them. Measuring goes on, and any fault that is seen is named.",
                severity="info" if self.trainer.is_deepspeed_enabled else None,
                advice=self._advice,
                reason=self.obstacle,
            )

    def begin_pass(self) -> None:
        self.notice_new_accumulation()

    def notice_new_accumulation(self) -> bool:
        """Trainer's loop follows a callback's change of the argument, and our plan does not."""
        before, now = self.session.ledger.shape.accumulation, self.trainer.args.gradient_accumulation_steps
        if now != before:
            self.step_aside(
                f"gradient_accumulation_steps was changed from {before} to {now} in mid-run",
                "Keep it as it is within a run, or resume from a checkpoint with the new value.",
            )
            self._name_obstacle()
        return bool(now != before)

    def recount(self) -> None:
        state, ledger = self.trainer.state, self.session.ledger
        epoch = ledger.epoch
        if self.session.loop is None or epoch is None or epoch == state.epoch or not ledger.fetched:
            return
        if ledger.promised is None and self.first_time("epoch"):
            self.say(
                "epochs-miscounted",
                f"Trainer logs epoch {state.epoch:.2f} after {epoch:.2f} passes of the stream.",
                "From here on the logged epoch counts passes." if self.corrects else self.why_not(),
                corrected=self.corrects,
                logged=state.epoch,
                passes=epoch,
            )
        if self.corrects:
            state.epoch = epoch

    def _create_scheduler(self, call: Call, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        total = self.session.guarded(self, self._schedule_length, num_training_steps)
        return call(total or num_training_steps, *args, **kwargs)

    def _schedule_length(self, asked: int) -> int:
        loop = adapter.loop_of(self.trainer)
        if loop is not None and asked == loop.max_steps:
            self._scheduled = self.total(loop)
            return self._scheduled
        return asked

    def _correct(self, loop: adapter.Loop, right: int) -> None:
        trainer, ledger = self.trainer, self.session.ledger
        if self.corrects and self._scheduled != right and not self._own_scheduler:
            if trainer._created_lr_scheduler:
                schedule.rebuild(trainer, right)
            else:
                self.step_aside("the scheduler was built before the callback was first heard")
        if self.corrects:
            schedule.set_length(trainer, right, last_step=right)
            action = f"The run takes {right} steps, and the schedule, the progress bar and all ratios follow."
            if self._own_scheduler:
                action = f"The run takes {right} steps. The scheduler is your own: it must be that long too."
        else:
            action = self.why_not()
        epochs, accumulation = trainer.args.num_train_epochs, ledger.shape.accumulation
        self.say(
            "steps-miscounted",
            f"Trainer planned {loop.max_steps} steps, but {epochs:g} epochs of {ledger.promised} batches at "
            f"gradient_accumulation_steps={accumulation} take {right}. It would stop early.",
            action,
            corrected=self.corrects,
            planned_steps=loop.max_steps,
            right_steps=right,
            batches_per_epoch=ledger.promised,
        )
