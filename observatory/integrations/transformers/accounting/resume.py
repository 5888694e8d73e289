"""Resumes a run at the row, the step and the random state at which its checkpoint stopped."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback

from observatory.core import signatures
from observatory.core.errors import CheckpointError
from observatory.core.patching import Call, Patches
from observatory.core.text import listed
from observatory.distributed import ranks
from observatory.engine.progress import Position
from observatory.integrations.transformers import adapter
from observatory.integrations.transformers.accounting import schedule
from observatory.integrations.transformers.accounting.bookmark import EpochBegin, PassStart
from observatory.integrations.transformers.accounting.bookmarking import Bookmarking
from observatory.integrations.transformers.accounting.checkpoint_files import lacks_random_state
from observatory.integrations.transformers.accounting.fast_forward import FastForward
from observatory.integrations.transformers.accounting.loader import Loader
from observatory.integrations.transformers.accounting.resumption import Resumption, work_out
from observatory.integrations.transformers.accounting.steps import StepAccounting
from observatory.integrations.transformers.part import Part
from observatory.snapshots.random_state import capture_random

_SWITCH = "resume"
_RELIED_ON = ("_train_batch_size", "_evaluate", "_determine_best_metric")
_TURN_OFF = 'Resume again with disable="resume".'
_SAME_SHAPE = "The batch arguments and the world size are the checkpoint's, and need no change."


class ExactResume(Part):
    """The loop is steered to the start of the right pass, and we take its loader on from there."""

    title = "Exact resume"
    depth = 80

    def attach(self) -> None:
        self._resumption: Resumption | None = None
        self._steering, self._loops = False, 0
        self._trainers_batch: int | None = None  # that Trainer would use, where it is not that of the arguments
        self._moves_place = False  # from where Trainer has it
        self._rest: Iterator[Any] | None = None
        self._pass_is_new = self._has_begun_a_pass = self._is_loaded = self.has_stopped_early = False
        for name in _RELIED_ON:  # a loop that has been steered cannot be steered back
            getattr(self.trainer, name)
        self._around_fetch = signatures.fitted(self.trainer, "get_batch_samples", self._get_batch_samples, takes=2)
        self.patches.wrap(self.trainer, "_inner_training_loop", self._inner_training_loop)
        self.patches.wrap(self.trainer, "_load_callback_state", self._state_loaded)
        self.patches.wrap(self.trainer, "_load_rng_state", self._load_rng_state, takes=1)
        if self.trainer.args.device.type == "cpu" and self.settings.allows(_SWITCH):
            self.patches.wrap(self.trainer, "_load_optimizer_and_scheduler", adapter.loading_to_host)
        if self.session.late and (loop := adapter.loop_of(self.trainer)) and loop.resume_from_checkpoint:
            self._work_out(loop)
            steps, resumption = self.session.part(StepAccounting), self._resumption
            if steps and resumption and loop.position and not resumption.agrees_with(loop.position, loop.max_steps):
                steps.step_aside("the callback was added after Trainer had decided where to resume")

    def _obstacle(self) -> str | None:
        """The action of a finding, if the resume is to be left to Trainer."""
        steps = self.session.part(StepAccounting)
        if not self.settings.allows(_SWITCH):
            return self.settings.why_not(_SWITCH)
        if steps and not steps.corrects:
            return steps.why_not()
        own_way = any(adapter.overrides(self.trainer, name) for name in ("_run_epoch", "get_resumed_dataloader"))
        if own_way or not steps or not self.session.part(Bookmarking):
            return "Nothing was changed, because this Trainer resumes in its own way."
        return None

    # Before the loop begins.

    def _inner_training_loop(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._resumption, self._steering, self._trainers_batch = None, False, None
        self._pass_is_new = self._has_begun_a_pass = self._is_loaded = False  # auto_find_batch_size comes here again
        if kwargs.get("resume_from_checkpoint") and "batch_size" in kwargs and not self._obstacle():
            if kwargs["batch_size"] != self.trainer.args.train_batch_size:  # 4.x silently goes back to the checkpoint's
                self._trainers_batch = kwargs["batch_size"]
            kwargs["batch_size"] = self.trainer.args.train_batch_size
        return call(*args, **kwargs)

    def _state_loaded(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if loop := adapter.loop_of(self.trainer):
            self.session.guarded(self, self._work_out, loop)
            if self.trainer.args.world_size > 1:
                self.session.run.probe("Telling the other ranks of a resume", self._tell_ranks, loop)
            if self._resumption and not self._obstacle():
                self._steer(loop, self._resumption)
        return result

    def _work_out(self, loop: adapter.Loop) -> None:
        steps, loader = self.session.part(StepAccounting), loop.train_dataloader
        total = steps.right_total(loop) if steps else loop.max_steps
        ledger = self.session.ledger_for(loader)
        self._resumption = work_out(self.trainer, _folder_of(loop), Loader(loader), ledger, total, self.settings.exact)

    def _tell_ranks(self, loop: adapter.Loop) -> None:
        """Without waiting for them: one that has died by now must end the job at the first collective, as on stock."""
        rank, world, resumption = self.trainer.args.process_index, self.trainer.args.world_size, self._resumption
        self._loops += 1
        own = "placed" if resumption else "lost"
        if resumption and resumption.has_optimizer and lacks_random_state(_folder_of(loop), rank, world):
            own = "no random state"
            resumption.doubts.append(f"the checkpoint has no random state of rank {rank}")
        ranks.agree(self._key(rank), own)

    def _key(self, rank: int) -> str:
        return f"resume/{self.session.run.info.id}/{self._loops}/{rank}"

    def step_end(self) -> None:
        """The first update has had a collective, so each rank has told by now what it will."""
        self.session.stop_telling(self, "step_end")
        args = self.trainer.args
        if not (self._loops and self._steering and args.process_index == 0):
            return
        told = {rank: ranks.look_up(self._key(rank)) for rank in range(1, args.world_size)}
        if self._moves_place and (lost := [str(rank) for rank, own in told.items() if own in (None, "lost")]):
            raise CheckpointError(
                f"Rank 0 resumes at the checkpoint's true place, and rank {listed(lost)} where Trainer has it, so they "
                f"would wait for each other for good. Add the callback on every rank. Or: {_TURN_OFF}"
            )
        if lacking := [str(rank) for rank, own in told.items() if own == "no random state"]:
            message = f"The checkpoint has no random state of rank {listed(lacking)}."
            action = f"This is inexact: with no random state of rank {listed(lacking)}, its draws are new."
            self.say("resume-misplaced", message, action, advice="Copy the files of all ranks.", exact=False)

    def _steer(self, loop: adapter.Loop, resumption: Resumption) -> None:
        """The loop takes its pass and its place from the step. Its passes must also suffice for the steps left."""
        plan, state = resumption.plan, self.trainer.state
        first = loop.num_train_epochs if resumption.is_finished else plan.position.epoch
        if self.trainer.args.max_steps > 0 and plan.passes_needed and not resumption.is_finished:
            first = min(first, loop.num_train_epochs - plan.passes_needed)
        self._steering, state.global_step = True, first * loop.num_update_steps_per_epoch

        def unsteer() -> None:
            if not self.session.began:
                state.global_step = resumption.step

        self.patches.on_undo(unsteer)

    def begin(self) -> None:
        loop, resumption = self.session.loop, self._resumption
        if loop is None or not loop.resume_from_checkpoint:
            return
        if resumption is None:
            self.say(
                "correction-unavailable",
                f"The place at which {Path(loop.resume_from_checkpoint).name} resumes cannot be checked: its files do "
                "not fit this dataset, or the data loader is of a kind that we do not know.",
                "It is left as Trainer has it.",
                advice="Resume with the dataset that the checkpoint was trained on.",
            )
            return
        if self._steering:
            try:
                self._take_over(loop, resumption)
            except Exception:
                message = f"The run could not be taken to {resumption.place(resumption.plan.position)}."
                self.say("resume-misplaced", message, "Rows may repeat.", advice=_TURN_OFF, exact=False)
                raise
        elif resumption.skips_data and not (
            resumption.doubts or resumption.plan.position.is_start or Loader(loop.train_dataloader).order_is_seeded
        ):
            resumption.doubts.append("Trainer draws a new order for this pass, so its rows may repeat or be missed")
        self._report(loop, resumption)

    def _take_over(self, loop: adapter.Loop, resumption: Resumption) -> None:
        trainer, plan, saved = self.trainer, resumption.plan, resumption.saved.progress
        total, offset = trainer.state.max_steps, saved.step - plan.schedule_step
        adapter.set_step(trainer, saved.step)
        self.session.ledger.move_to(plan.position)
        self._bookmarks.schedule_offset = offset
        trainer.state.train_batch_size = trainer._train_batch_size
        if total != saved.schedule_length or offset:
            schedule.set_length(trainer, total, plan.last_step)
        # The saved scheduler stands at the step of its own run, less the steps that an fp16 scaler skipped.
        steps = plan.schedule_step - (saved.schedule_step if resumption.saved.ours else saved.step)
        if not resumption.has_optimizer:
            steps = plan.schedule_step - getattr(trainer.lr_scheduler, "last_epoch", 0)
        recounted = total not in (loop.max_steps, saved.schedule_length)
        if (steps or recounted) and not schedule.shift(trainer.lr_scheduler, steps) and steps:
            resumption.doubts.append("this kind of scheduler cannot be moved to the same share of the work")
        self.loop_patches.hook(trainer, "get_batch_samples", self._around_fetch)
        self.loop_patches.wrap(trainer.callback_handler, "on_epoch_begin", self._on_epoch_begin)
        if trainer.args.eval_on_start:
            self.loop_patches.wrap(trainer, "_evaluate", self._evaluate)

    def _evaluate(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """An uninterrupted run has no evaluation at this start, so it must use up no patience."""
        if self._has_begun_a_pass:
            return call(*args, **kwargs)
        with Patches() as patches:
            for callback in self.trainer.callback_handler.callbacks:
                if isinstance(callback, EarlyStoppingCallback):
                    patches.set(callback, "early_stopping_patience", math.inf)
                    patches.set(callback, "early_stopping_patience_counter", callback.early_stopping_patience_counter)
            return call(*args, **kwargs)

    def _report(self, loop: adapter.Loop, resumption: Resumption) -> None:
        step, plan, per_pass = resumption.step, resumption.plan, loop.num_update_steps_per_epoch
        trainers = Position(step // per_pass, step % per_pass * resumption.shape.accumulation)
        agrees = resumption.agrees_with(trainers, loop.max_steps) and not self._trainers_batch
        self._moves_place = not agrees
        code, message = "resumed", f"The checkpoint of step {step} stopped {resumption.stopped_at}."
        action = (
            f"The run goes on at {resumption.place(plan.position)}, from step {plan.schedule_step} of its schedule, to "
            f"step {plan.last_step}."
        )
        advice = _SAME_SHAPE if resumption.has_saved_shape else None
        if resumption.is_finished:
            action = "That is all the work that the arguments ask for, so the run takes no step."
            advice = "To train on, raise num_train_epochs or max_steps. They include what the checkpoint has done."
        if not self._steering:
            action = self._obstacle() or "The place is right, and is left to Trainer."
        if self._trainers_batch:
            code = "resume-misplaced"
            message += (
                f" Trainer would ignore the new batch size, and go on with the checkpoint's {self._trainers_batch}."
            )
        elif not agrees:
            code = "resume-misplaced"
            message += f" Trainer would go on at {resumption.place(trainers)}, from step {step} of the schedule."
        new_draws = None if resumption.is_finished else resumption.new_draws
        if new_draws:
            action += f" If the loader's workers draw random numbers, as for augmentation, those are new. {new_draws}"
        if resumption.doubts:
            code, action = "resume-misplaced", f"{action} This is inexact: {'; '.join(resumption.doubts)}."
        self.say(
            code,
            message,
            action,
            step=step + 1,
            advice=None if code == "resumed" else advice,
            corrected=self._steering and not agrees,
            checkpoint_step=step,
            epoch=plan.position.epoch + 1,
            row=plan.position.rows_in_pass(resumption.shape),
            exact=not (resumption.doubts or new_draws),
        )

    # In the loop.

    @property
    def _bookmarks(self) -> Bookmarking:
        bookmarks = self.session.part(Bookmarking)
        assert bookmarks
        return bookmarks

    def begin_pass(self) -> None:
        self._rest, self._pass_is_new, self._has_begun_a_pass = None, True, True

    def _on_epoch_begin(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Trainer loads the random state after this event, and so undoes what a callback draws or seeds in it."""
        if not self._has_begun_a_pass and (resumption := self._resumption) and (loop := self.session.loop):
            self._has_begun_a_pass = True
            if resumption.saved.epoch_begin:
                self.session.guarded(self, self._rewind_to, resumption.saved.epoch_begin)
            elif resumption.plan.position.is_start:
                self.trainer._load_rng_state(loop.resume_from_checkpoint)
        return call(*args, **kwargs)

    def _rewind_to(self, begin: EpochBegin) -> None:
        begin.random.restore()
        self._bookmarks.loader.data_generators.load(begin.generators)

    def _load_rng_state(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._steering and self._resumption and self.session.loop):
            result = call(*args, **kwargs)
            if self.session.began and (bookmarks := self.session.part(Bookmarking)):
                bookmarks.note_pass_start()
            return result
        if not self._is_loaded:
            self._is_loaded = True
            self.session.guarded(self, self._presume_pass_start, self._resumption)
            call(*args, **kwargs)
            self.session.guarded(self, self._restore_generators, self._resumption)
            self._pay_evaluation(self._resumption, self.session.loop)
        if self._pass_is_new:
            self.session.guarded(self, self._go_to_bookmark, self._resumption)
        return None

    def _presume_pass_start(self, resumption: Resumption) -> None:
        """As Trainer does: from the state that the script has seeded, which is about to be replaced."""
        saved, now = resumption.saved, resumption.shape
        if saved.pass_start is None:
            window, then = getattr(self._bookmarks.loader.length_grouper, "batch_size", 0), saved.progress.shape
            if window == now.batch * now.accumulation:  # as Trainer's own sampler has it
                window = then.batch * then.accumulation
            saved = replace(saved, pass_start=PassStart(capture_random(), window))
            self._resumption = replace(resumption, saved=saved)

    def _restore_generators(self, resumption: Resumption) -> None:
        self._bookmarks.loader.data_generators.load(resumption.saved.data_generators)
        self._bookmarks.rewind_sampler(resumption.saved.sampler_state)

    def _pay_evaluation(self, resumption: Resumption, loop: adapter.Loop) -> None:
        """A checkpoint of an epoch's last step comes before that epoch's evaluation, which draws random numbers too."""
        args, position = self.trainer.args, self.session.ledger.position
        closed = resumption.saved.epoch_closed if resumption.saved.ours else args.save_strategy != "steps"
        due = args.eval_strategy == "epoch" and args.eval_delay <= position.epoch and resumption.skips_data
        if due and not closed and position.epoch and position.is_start:
            metrics = self.trainer._evaluate(loop.trial, loop.ignore_keys_for_eval)
            self.trainer._determine_best_metric(metrics=metrics, trial=loop.trial)  # early stopping goes by it
            self.has_stopped_early = self.trainer.control.should_training_stop

    def _go_to_bookmark(self, resumption: Resumption) -> None:
        ledger, bookmarks = self.session.ledger, self._bookmarks
        loader = bookmarks.loader
        if ledger.position.is_start:
            if loader.workers and loader.base.persistent_workers and ledger.position.epoch:
                loaded, sampler = capture_random(), bookmarks.sampler_now()
                iter(loader.base)  # starting them draws a seed, which only the first pass of a run does
                loaded.restore()
                bookmarks.rewind_sampler(sampler)
            bookmarks.note_pass_start()
            return
        bookmarks.pass_start = resumption.saved.pass_start
        forward = bookmarks.read_ahead.forward = FastForward(
            loader, resumption.saved, ledger.position, resumption.rereads
        )
        self.loop_patches.on_undo(forward.cancel)
        self._rest = self._rest_of_pass(forward)
        if steps := self.session.part(StepAccounting):
            steps.steered_pass = ledger.position.epoch

    def _rest_of_pass(self, forward: FastForward) -> Iterator[Any]:
        empty = True
        for batch in forward.batches():
            empty = False
            yield batch
        if empty:  # a stream had ended just at the checkpoint, and the loop would take an empty pass for the end
            self.session.ledger.begin_pass()
            self._bookmarks.note_pass_start()
            self._set_epoch()
            yield from self._bookmarks.loader.outer

    def _get_batch_samples(self, call: Call, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        if self.has_stopped_early:  # the loop asks whether to stop only after a window
            trainers_log = logging.getLogger("transformers.trainer")
            trainers_log.addFilter(_is_not_about_an_empty_pass)
            self.loop_patches.on_undo(lambda: trainers_log.removeFilter(_is_not_about_an_empty_pass))
            return [], None
        if self._pass_is_new:
            self._pass_is_new = False
            self._set_epoch()
        return call(self._rest or epoch_iterator, *args, **kwargs)

    def _set_epoch(self) -> None:
        loader = self.trainer.callback_handler.train_dataloader
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(self.session.ledger.position.epoch)


def _folder_of(loop: adapter.Loop) -> Path:
    return Path(str(loop.resume_from_checkpoint))


def _is_not_about_an_empty_pass(record: logging.LogRecord) -> bool:
    return "not to be a single sample" not in str(record.msg)
