"""Resumes a run at the row, the step and the random state at which its checkpoint stopped."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from observatory.accounting.ledger import Ledger, Position
from observatory.accounting.plan import Shape
from observatory.accounting.resume import Continuation, Progress, continue_from
from observatory.core.patching import Call
from observatory.remedies.random_state import RandomState
from observatory.trainer import adapter
from observatory.trainer.accounting import bookmark, schedule
from observatory.trainer.accounting.bookmark import Bookmark
from observatory.trainer.accounting.fast_forward import FastForward, can_skip_rows
from observatory.trainer.accounting.loader import Loader
from observatory.trainer.accounting.marks import Mark, ReadAhead
from observatory.trainer.accounting.steps import StepAccounting
from observatory.trainer.part import Part

_SWITCH = "resume"


class ExactResume(Part):
    """The loop is steered to the start of the right pass, and we take its loader on from there."""

    title = "Exact resume"
    depth = 80

    def attach(self) -> None:
        self._saved: Bookmark | None = None
        self._plan: Continuation | None = None
        self._steering = False
        self._resumed_batches: Iterator[Any] | None = None
        self._doubts: list[str] = []
        wrap = self.patches.wrap
        wrap(self.trainer, "_inner_training_loop", self._inner_training_loop)
        wrap(self.trainer, "_load_callback_state", self._state_loaded)
        wrap(self.trainer, "_load_rng_state", self._load_rng_state, takes=1)
        wrap(self.trainer, "get_batch_samples", self._get_batch_samples, takes=2)
        wrap(self.trainer, "_save_checkpoint", self._save_checkpoint, takes=2)
        if self.session.late and (loop := adapter.loop_of(self.trainer)) and loop.resume_from_checkpoint:
            self._read(loop, may_steer=False)

    # Before the loop begins.

    def _inner_training_loop(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        arguments = self.trainer.args
        self._saved = self._plan = None
        self._steering = False
        if kwargs.get("resume_from_checkpoint") and "batch_size" in kwargs and self._may_correct():
            kwargs["batch_size"] = arguments.train_batch_size  # 4.x silently goes back to the checkpoint's
        return call(*args, **kwargs)

    def _may_correct(self) -> bool:
        steps = self.session.part(StepAccounting)
        replaced = any(adapter.overrides(self.trainer, name) for name in ("_run_epoch", "get_resumed_dataloader"))
        return self.settings.allows(_SWITCH) and steps is not None and steps.corrects and not replaced

    def _state_loaded(self, call: Call) -> Any:
        result = call()
        if loop := adapter.loop_of(self.trainer):
            self.session.guarded(self, self._read, loop, self._may_correct())
        return result

    def _read(self, loop: adapter.Loop, may_steer: bool) -> None:
        trainer, state, steps = self.trainer, self.trainer.state, self.session.part(StepAccounting)
        folder, loader = Path(str(loop.resume_from_checkpoint)), Loader(loop.train_dataloader)
        ledger = self.session.ledger_for(loop.train_dataloader)
        # By now the loop may have put this run's length in place of the checkpoint's.
        stored = type(state).load_from_json(str(folder / "trainer_state.json"))
        saved = bookmark.read(folder, trainer.args.process_index, trainer.args.world_size, stored)
        self._saved = saved = saved or bookmark.infer(folder, stored, ledger, loader.is_stream)
        if saved is None or steps is None or not loader.is_known:
            return
        self._plan = plan = self._continuation(saved, loader, ledger, steps.right_total(loop))
        if self.session.late and not self._agrees_with(loop.position, ledger.shape):
            steps.step_aside("the callback was added after Trainer had decided where to resume")
        if may_steer:
            # The loop takes its pass and its place from the step. Its passes must also suffice for the steps left.
            first = plan.position.epoch
            if plan.last_step <= saved.progress.step:
                first = loop.num_train_epochs
            elif trainer.args.max_steps > 0 and plan.passes_needed:
                first = min(first, loop.num_train_epochs - plan.passes_needed)
            self._steering = True
            self.patches.on_undo(lambda: self._unsteer(state, saved.progress.step))
            state.global_step = first * loop.num_update_steps_per_epoch

    def _unsteer(self, state: Any, step: int) -> None:
        if not self.session.began:
            state.global_step = step

    def _continuation(self, saved: Bookmark, loader: Loader, ledger: Ledger, total: int) -> Continuation:
        args, shape, progress = self.trainer.args, ledger.shape, saved.progress
        self._doubts = []
        if args.ignore_data_skip:
            plan = continue_from(progress, shape, ledger.promised, ledger.dataset_rows, total, args.max_steps <= 0)
            updates = shape.updates_for(ledger.promised or 1)
            passes = plan.passes_needed and -(-(plan.last_step - progress.step) // updates)
            return replace(plan, position=Position(plan.position.epoch), passes_needed=passes)
        resized = (shape.batch, shape.world) != (progress.shape.batch, progress.shape.world)
        rows = progress.position.rows_in_pass(progress.shape)
        if (resized or progress.position.rows) and rows and not can_skip_rows(loader, shape):
            self._doubts.append(
                "this loader's order depends on the batch size, so rows of this pass may repeat or be missed"
            )
            position = Position(progress.position.epoch, rows // shape.rows_per_batch)
            same_rows = replace(progress.shape, batch=shape.batch, world=shape.world)
            progress = replace(progress, position=position, shape=same_rows, batches_per_pass=None)
        elif rows and not saved.pass_random and not loader.order_is_seeded:
            self._doubts.append(
                "the checkpoint does not tell the order of this pass, so its rows may repeat or be missed"
            )
        if not resized and progress.batches_per_pass not in (ledger.promised, None):
            self._doubts.append(f"a pass had {progress.batches_per_pass} batches and now has {ledger.promised}")
        return continue_from(progress, shape, ledger.promised, ledger.dataset_rows, total, args.max_steps <= 0)

    def _agrees_with(self, trainers: Position | None, shape: Shape) -> bool:
        """Whether Trainer, left alone, goes on at the same row and on the same schedule."""
        assert self._plan and self._saved
        right, progress = self._plan.position, self._saved.progress
        if self._plan.last_step <= progress.step or trainers is None:
            return True
        same_row = (trainers.epoch, trainers.rows_in_pass(shape)) == (right.epoch, right.rows_in_pass(shape))
        return (same_row or self.trainer.args.ignore_data_skip) and self._plan.schedule_step == progress.step

    def begin(self) -> None:
        trainer, loop, ledger = self.trainer, self.session.loop, self.session.ledger
        self._loader = Loader(trainer.callback_handler.train_dataloader)
        self._ahead = ReadAhead(self._loader, ledger.shape.accumulation, self.loop_patches)
        self._mark = Mark()
        self._pass_random: RandomState | None = None
        self._epoch_closed = False
        self._schedule_offset = 0
        if loop is None or not loop.resume_from_checkpoint:
            return
        if self._saved is None or self._plan is None:
            cause = (
                "its data loader is of a kind we do not know" if self._saved else "its files do not fit this dataset"
            )
            message = f"The place at which {Path(loop.resume_from_checkpoint).name} resumes cannot be checked: {cause}."
            self.say(
                "correction-unavailable", message, "It is left as Trainer has it.", advice="Keep the dataset as it was."
            )
            return
        if self._steering:
            self._take_over(loop, self._saved.progress, self._plan)
        self._report(loop, self._saved, self._plan)

    def _take_over(self, loop: adapter.Loop, saved: Progress, plan: Continuation) -> None:
        trainer = self.trainer
        adapter.set_step(trainer, saved.step)
        self.session.meter.begin_at(saved.step)
        self.session.ledger.move_to(plan.position)
        self._schedule_offset = saved.step - plan.schedule_step
        trainer.state.train_batch_size = trainer._train_batch_size
        total = self._total()
        if total != saved.schedule_length or self._schedule_offset:
            schedule.set_length(trainer, total, plan.last_step)
        # The saved scheduler stands at the step of its own run, less the steps that an fp16 scaler skipped.
        stood_at = saved.schedule_step if self._saved and self._saved.ours else saved.step
        steps = plan.schedule_step - stood_at
        recounted = total not in (loop.max_steps, saved.schedule_length)
        if (steps or recounted) and not schedule.shift(trainer.lr_scheduler, steps) and steps:
            self._doubts.append("this kind of scheduler cannot be moved to the same share of the work")

    def _total(self) -> int:
        steps, loop = self.session.part(StepAccounting), self.session.loop
        return steps.total(loop) if steps and loop else int(self.trainer.state.max_steps)

    def _report(self, loop: adapter.Loop, saved: Bookmark, plan: Continuation) -> None:
        shape, step, position = self.session.ledger.shape, saved.progress.step, plan.position
        per_pass = loop.num_update_steps_per_epoch
        trainers = Position(step // per_pass, step % per_pass * shape.accumulation)
        place = f"row {position.rows_in_pass(shape)} of epoch {position.epoch + 1}"
        evidence: dict[str, Any] = {
            "checkpoint_step": step,
            "epoch": position.epoch + 1,
            "row": position.rows_in_pass(shape),
        }
        doubts = f" This is inexact: {'; '.join(self._doubts)}." if self._doubts else ""
        done = (
            f"It goes on at {place}, from step {plan.schedule_step} of the schedule, to step {plan.last_step}.{doubts}"
        )
        action = done if self._steering else self._why_not()
        if not self._agrees_with(trainers, shape) or doubts:
            stock = f"row {trainers.rows_in_pass(shape)} of epoch {trainers.epoch + 1}"
            message = (
                f"The checkpoint stopped at {place}. Trainer would go on at {stock}, at step {step} of the schedule."
            )
            self.say("resume-misplaced", message, action, step=step + 1, exact=not doubts, **evidence)
        else:
            action = done if self._steering else "The place is right, and is left to Trainer."
            self.say("resumed", f"Resumed after step {step}, at {place}.", action, step=step + 1, **evidence)

    def _why_not(self) -> str:
        steps = self.session.part(StepAccounting)
        if not self.settings.allows(_SWITCH):
            return self.settings.why_not(_SWITCH)
        if steps and not steps.corrects:
            return steps.why_not()
        return "Nothing was changed, because this Trainer resumes in its own way."

    # In the loop.

    def begin_pass(self) -> None:
        self._resumed_batches, self._epoch_closed, self._mark = None, False, Mark()
        self._pass_random = RandomState.capture()
        self._pass_is_new = True

    def _load_rng_state(self, call: Call, checkpoint: str, /) -> Any:
        result = call(checkpoint)
        if self._steering and self._saved and self.session.loop:
            self._pay_evaluation(self._saved, self.session.loop)
            self.session.guarded(self, self._go_to_bookmark, self._saved)
        elif self.session.began:  # the order of a pass that Trainer has resumed itself is not known to us
            self._pass_random = None if self.session.ledger.position.batches else RandomState.capture()
        return result

    def _pay_evaluation(self, saved: Bookmark, loop: adapter.Loop) -> None:
        """A checkpoint of an epoch's last step comes before that epoch's evaluation, which draws random numbers too."""
        args, position = self.trainer.args, self.session.ledger.position
        closed = saved.epoch_closed if saved.ours else args.save_strategy != "steps"
        due = args.eval_strategy == "epoch" and args.eval_delay <= position.epoch and not args.ignore_data_skip
        if due and not closed and position.epoch and position == Position(position.epoch):
            self.trainer._evaluate(loop.trial, loop.ignore_keys_for_eval)

    def _go_to_bookmark(self, saved: Bookmark) -> None:
        ledger, loader = self.session.ledger, self._loader
        if loader.workers and loader.base.persistent_workers and ledger.position.epoch:
            loaded = RandomState.capture()
            iter(loader.base)  # starting them draws a seed, which the first pass of the interrupted run had drawn
            loaded.restore()
        if ledger.position == Position(ledger.position.epoch):
            self._pass_random = RandomState.capture()
            return
        self._pass_random = saved.pass_random
        forward = self._ahead.forward = FastForward(loader, saved, ledger.position, ledger.shape)
        self.loop_patches.on_undo(forward.cancel)
        self._resumed_batches = self._rest_of_pass(forward)

    def _rest_of_pass(self, forward: FastForward) -> Iterator[Any]:
        empty = True
        for batch in forward.batches():
            empty = False
            yield batch
        if empty:  # a stream had ended just at the checkpoint, and the loop would take an empty pass for the end
            self.session.ledger.begin_pass()
            self._pass_random = RandomState.capture()
            self._set_epoch()
            yield from self._loader.outer

    def _get_batch_samples(self, call: Call, iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._steering and self._pass_is_new:
            self._pass_is_new = False
            self._set_epoch()
        return call(self._resumed_batches or iterator, *args, **kwargs)

    def _set_epoch(self) -> None:
        if hasattr(self._loader.outer, "set_epoch"):
            self._loader.outer.set_epoch(self.session.ledger.position.epoch)

    def step_end(self) -> None:
        self._mark = self._ahead.latest

    def end_pass(self) -> None:
        self._epoch_closed = self.session.ledger.pass_is_over or not self.trainer.control.should_training_stop

    def _save_checkpoint(self, call: Call, model: Any, trial: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = call(model, trial, *args, **kwargs)
        if self.session.loop and self.settings.allows(_SWITCH):
            self.session.run.probe("Writing our file into checkpoints", self._write, trial)
        return result

    def _write(self, trial: Any) -> None:
        trainer, ledger, state = self.trainer, self.session.ledger, self.trainer.state
        folder = Path(trainer._get_output_dir(trial)) / f"checkpoint-{state.global_step}"
        over = ledger.pass_is_over or self._epoch_closed
        position = Position(ledger.position.epoch + 1) if over else ledger.position
        schedule_step = state.global_step - self._schedule_offset
        progress = Progress(state.global_step, schedule_step, self._total(), ledger.shape, position, ledger.promised)
        if over or position == Position(position.epoch):
            saved = Bookmark(progress, epoch_closed=self._epoch_closed or not over)
        else:
            saved = Bookmark(progress, False, self._pass_random, *self._mark)
        if folder.is_dir():
            bookmark.write(saved, folder, trainer.args.process_index, state.epoch)
