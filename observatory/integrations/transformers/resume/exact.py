"""Resumes a run at the row, the step and the random state at which its checkpoint stopped."""

import logging
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback

from observatory.compat import transformers as compat
from observatory.core.errors import CheckpointError
from observatory.core.isolation import user_call
from observatory.core.patching import Call, Patches
from observatory.core.text import listed
from observatory.data.dataloader_state import EpochBegin, EpochOrder
from observatory.distributed import ranks
from observatory.engine.epoch_tracker import Position
from observatory.engine.order import Stage
from observatory.integrations.accelerate.dataloader import DataloaderInfo
from observatory.integrations.accelerate.dataloader_tracker import DataloaderTracker
from observatory.integrations.accelerate.fast_forward import FastForward
from observatory.integrations.transformers import facts
from observatory.integrations.transformers.plugin import TrainerPlugin
from observatory.integrations.transformers.resume.checkpoint_files import lacks_random_state
from observatory.integrations.transformers.resume.resumption import Resumption, work_out
from observatory.integrations.transformers.steps import schedule
from observatory.integrations.transformers.steps.step_plan import StepPlan
from observatory.integrations.transformers.targets import TrainerStage
from observatory.snapshots.random_state import capture_random

_SWITCH = "resume"
_TURN_OFF = 'Resume again with disable="resume".'
_FOR_THE_EPOCH = frozenset(("ExactResume", "StepAccounting", "LastUpdate"))
_SAME_SHAPE = "The batch arguments and the world size are the checkpoint's, and need no change."


class ExactResume(TrainerPlugin):
    """The loop is moved to the start of the right epoch, and we take its loader on from there."""

    title = "Exact resume"
    _relies_on: frozenset[str] = frozenset()  # plugins, until the resume is finished

    def on_attach(self) -> None:
        self._resumption: Resumption | None = None
        self._has_moved, self._loops = False, 0
        self._trainers_batch: int | None = None  # that Trainer would use, where it is not that of the arguments
        self._moves_place = False  # from where Trainer has it
        self._rest: Iterator[Any] | None = None
        self._epoch_is_new = self._has_started_an_epoch = self._is_loaded = False
        # These are tried now, since a loop that has been moved cannot be moved back.
        compat.batch_size(self.trainer)
        getattr(self.trainer, compat.EVALUATE), getattr(self.trainer, compat.RANK_METRICS)
        self.wrap(TrainerStage.TRAINING_LOOP, self._training_loop)
        self.wrap(TrainerStage.LOAD_CALLBACK_STATE, self._state_loaded)
        self.wrap(TrainerStage.LOAD_RANDOM_STATE, self._load_random_state)
        if self.loop.device.type == "cpu" and self.settings.allows(_SWITCH):
            self.wrap(Stage.LOAD_OPTIMIZER, self.loop.checkpoints.read_to_host)
        if self.loop.is_late and (trainers := compat.plan_of(self.trainer)) and trainers.resume_from_checkpoint:
            self._work_out(trainers)
            steps, resumption = self.find(StepPlan), self._resumption
            if (
                steps
                and resumption
                and trainers.start
                and not resumption.agrees_with(Position(*trainers.start), trainers.max_steps)
            ):
                steps.step_aside("the callback was added after Trainer had decided where to resume")

    def error_without(self, plugins: Collection[str]) -> CheckpointError | None:
        if self._relies_on.isdisjoint(plugins):
            return None
        return CheckpointError(
            "After a fault in Observatory (see its probe-failed finding) the resume cannot be finished, and rows would "
            f"repeat. {_TURN_OFF}"
        )

    def _obstacle(self) -> str | None:
        """The action of a finding, if the resume is to be left to Trainer."""
        steps = self.find(StepPlan)
        if not self.settings.allows(_SWITCH):
            return self.settings.why_not(_SWITCH)
        if steps and not steps.corrects:
            return steps.why_not()
        own_way = any(compat.overrides(self.trainer, name) for name in (compat.RUN_EPOCH, "get_resumed_dataloader"))
        if own_way or not steps or not self.find(DataloaderTracker):
            return "Nothing was changed, because this Trainer resumes in its own way."
        return None

    # Before the loop begins.

    def _training_loop(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._resumption, self._has_moved, self._trainers_batch = None, False, None
        self._epoch_is_new = self._has_started_an_epoch = self._is_loaded = (
            False  # auto_find_batch_size comes here again
        )
        if kwargs.get("resume_from_checkpoint") and "batch_size" in kwargs and not self._obstacle():
            if kwargs["batch_size"] != self.trainer.args.train_batch_size:  # 4.x silently goes back to the checkpoint's
                self._trainers_batch = kwargs["batch_size"]
            kwargs["batch_size"] = self.trainer.args.train_batch_size
        return call(*args, **kwargs)

    def _state_loaded(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if trainers := compat.plan_of(self.trainer):
            self.guarded(self._work_out, trainers)
            if self.trainer.args.world_size > 1:
                self.run.probe("Telling the other ranks of a resume", self._tell_ranks, trainers)
            if self._resumption and not self._obstacle():
                self._move_to_epoch_start(trainers, self._resumption)
        return result

    def _work_out(self, trainers: compat.TrainerPlan) -> None:
        steps, loader = self.find(StepPlan), trainers.train_dataloader
        total = steps.right_total(self.trainer, trainers) if steps else trainers.max_steps
        tracker = facts.epoch_tracker(self.trainer, loader)
        self._resumption = work_out(
            self.trainer, _folder_of(trainers), DataloaderInfo(loader), tracker, total, self.settings.exact
        )

    def _tell_ranks(self, trainers: compat.TrainerPlan) -> None:
        """Without waiting for them: one that has died by now must end the job at the first collective, as on stock."""
        rank, world, resumption = self.trainer.args.process_index, self.trainer.args.world_size, self._resumption
        self._loops += 1
        own = "placed" if resumption else "lost"
        if resumption and resumption.has_optimizer and lacks_random_state(_folder_of(trainers), rank, world):
            own = "no random state"
            resumption.doubts.append(f"the checkpoint has no random state of rank {rank}")
        ranks.agree(self._key(rank), own)

    def _key(self, rank: int) -> str:
        return f"resume/{self.run.info.id}/{self._loops}/{rank}"

    def on_step_end(self) -> None:
        """The first update has had a collective, so each rank has told by now what it will."""
        self.mute("on_step_end")
        self._relies_on &= _FOR_THE_EPOCH if self._rest else frozenset()
        args = self.trainer.args
        if not (self._loops and self._has_moved and args.process_index == 0):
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
            self.report("resume-misplaced", message, action, advice="Copy the files of all ranks.", exact=False)

    def _move_to_epoch_start(self, trainers: compat.TrainerPlan, resumption: Resumption) -> None:
        """The loop takes its epoch and its place from the step. Its epochs must also suffice for the steps left."""
        plan, state = resumption.plan, self.trainer.state
        first = trainers.num_train_epochs if resumption.is_finished else plan.position.epoch
        if self.trainer.args.max_steps > 0 and plan.epochs_needed and not resumption.is_finished:
            first = min(first, trainers.num_train_epochs - plan.epochs_needed)
        self._has_moved, state.global_step = True, first * trainers.num_update_steps_per_epoch
        self._relies_on = _FOR_THE_EPOCH | {"DataloaderCheckpoint"}

        def restore_step() -> None:
            if not self.steps.has_started:
                state.global_step = resumption.step

        self.patches.on_undo(restore_step)

    def on_train_start(self) -> None:
        trainers, resumption = self.loop.plan, self._resumption
        if trainers is None or not trainers.resume_from_checkpoint:
            return
        if resumption is None:
            cause, advice = "its files do not fit this dataset", "Resume with the dataset that it was trained on."
            if not DataloaderInfo(trainers.train_dataloader).is_known:
                cause, advice = "the data loader is of a kind that we do not know", "Use torch's own DataLoader."
            message = f"The place at which {_folder_of(trainers).name} resumes cannot be checked: {cause}."
            self.report("correction-unavailable", message, "It is left as Trainer has it.", advice=advice)
            return
        if self._has_moved:
            self._take_over(trainers, resumption)
        elif resumption.skips_data and not (
            resumption.doubts
            or resumption.plan.position.is_start
            or DataloaderInfo(trainers.train_dataloader).order_is_seeded
        ):
            resumption.doubts.append("Trainer draws a new order for this epoch, so its rows may repeat or be missed")
        self._report(trainers, resumption)

    def _take_over(self, trainers: compat.TrainerPlan, resumption: Resumption) -> None:
        trainer, plan, saved = self.trainer, resumption.plan, resumption.saved.progress
        step_plan, data = self.find(StepPlan), self.find(DataloaderTracker)
        assert step_plan and data
        self._step_plan, self._data = step_plan, data
        total, offset = trainer.state.max_steps, saved.step - plan.schedule_step
        compat.set_step(trainer, saved.step)
        self.steps.tracker.move_to(plan.position)
        self._step_plan.schedule_offset = offset
        trainer.state.train_batch_size = compat.batch_size(trainer)
        if total != saved.schedule_length or offset:
            schedule.set_length(trainer, total, plan.last_step)
        # The saved scheduler stands at the step of its own run, less the steps that an fp16 scaler skipped.
        steps = plan.schedule_step - (saved.schedule_step if resumption.saved.ours else saved.step)
        if not resumption.has_optimizer:
            steps = plan.schedule_step - getattr(trainer.lr_scheduler, "last_epoch", 0)
        recounted = total not in (trainers.max_steps, saved.schedule_length)
        if (steps or recounted) and not schedule.shift(trainer.lr_scheduler, steps) and steps:
            resumption.doubts.append("this kind of scheduler cannot be moved to the same share of the work")
        self.wrap(Stage.FETCH, self._fetch, self.train_patches)
        self.wrap(TrainerStage.EPOCH_START_CALLBACKS, self._epoch_start_callbacks, self.train_patches)
        if trainer.args.eval_on_start:
            self.wrap(TrainerStage.EVALUATE, self._evaluate, self.train_patches)

    def _evaluate(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """An uninterrupted run has no evaluation at this start, so it must use up no patience."""
        if self._has_started_an_epoch:
            return call(*args, **kwargs)
        with Patches() as patches:
            for callback in self.trainer.callback_handler.callbacks:
                if isinstance(callback, EarlyStoppingCallback):
                    patches.set(callback, "early_stopping_patience", math.inf)
                    patches.set(callback, "early_stopping_patience_counter", callback.early_stopping_patience_counter)
            return call(*args, **kwargs)

    def _report(self, trainers: compat.TrainerPlan, resumption: Resumption) -> None:
        step, plan, per_epoch = resumption.step, resumption.plan, trainers.num_update_steps_per_epoch
        theirs = Position(step // per_epoch, step % per_epoch * resumption.shape.accumulation)
        agrees = resumption.agrees_with(theirs, trainers.max_steps) and not self._trainers_batch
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
        if not self._has_moved:
            action = self._obstacle() or "The place is right, and is left to Trainer."
        if self._trainers_batch:
            code = "resume-misplaced"
            message += (
                f" Trainer would ignore the new batch size, and go on with the checkpoint's {self._trainers_batch}."
            )
        elif not agrees:
            code = "resume-misplaced"
            message += f" Trainer would go on at {resumption.place(theirs)}, from step {step} of the schedule."
        new_draws = None if resumption.is_finished else resumption.new_draws
        if new_draws:
            action += f" If the loader's workers draw random numbers, as for augmentation, those are new. {new_draws}"
        if resumption.doubts:
            code, action = "resume-misplaced", f"{action} This is inexact: {'; '.join(resumption.doubts)}."
        self.report(
            code,
            message,
            action,
            step=step + 1,
            advice=None if code == "resumed" else advice,
            corrected=self._has_moved and not agrees,
            checkpoint_step=step,
            epoch=plan.position.epoch + 1,
            row=plan.position.rows_in_epoch(resumption.shape),
            exact=not (resumption.doubts or new_draws),
        )

    # In the loop.

    def on_epoch_start(self) -> None:
        self._rest, self._epoch_is_new, self._has_started_an_epoch = None, True, True

    def on_epoch_end(self) -> None:
        self._relies_on = frozenset()

    def _epoch_start_callbacks(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Trainer loads the random state after this event, and so undoes what a callback draws or seeds in it."""
        if not self._has_started_an_epoch and (resumption := self._resumption) and (trainers := self.loop.plan):
            self._has_started_an_epoch = True
            if resumption.saved.epoch_begin:
                self.guarded(self._rewind_to, resumption.saved.epoch_begin)
            elif resumption.plan.position.is_start:
                user_call(compat.load_random_state, self.trainer, trainers.resume_from_checkpoint)
        return call(*args, **kwargs)

    def _rewind_to(self, begin: EpochBegin) -> None:
        begin.random.restore()
        self._data.loader.data_generators.load(begin.generators)

    def _load_random_state(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._has_moved and self._resumption and self.loop.plan):
            result = call(*args, **kwargs)
            if self.steps.has_started and (data := self.find(DataloaderTracker)):
                data.note_epoch_order()
            return result
        if not self._is_loaded:
            self._is_loaded = True
            self.guarded(self._presume_epoch_order, self._resumption)
            call(*args, **kwargs)
            self.guarded(self._restore_generators, self._resumption)
            self._run_missed_evaluation(self._resumption, self.loop.plan)
        if self._epoch_is_new:
            self.guarded(self._go_to_saved_place, self._resumption)
        return None

    def _presume_epoch_order(self, resumption: Resumption) -> None:
        """As Trainer does: from the state that the script has seeded, which is about to be replaced."""
        saved, now = resumption.saved, resumption.shape
        if saved.epoch_order is None:
            window, then = getattr(self._data.loader.length_grouper, "batch_size", 0), saved.progress.shape
            if window == now.batch * now.accumulation:  # as Trainer's own sampler has it
                window = then.batch * then.accumulation
            saved = replace(saved, epoch_order=EpochOrder(capture_random(), window))
            self._resumption = replace(resumption, saved=saved)

    def _restore_generators(self, resumption: Resumption) -> None:
        self._data.loader.data_generators.load(resumption.saved.data_generators)
        self._data.rewind_sampler(resumption.saved.sampler_state)

    def _run_missed_evaluation(self, resumption: Resumption, trainers: compat.TrainerPlan) -> None:
        """A checkpoint of an epoch's last step comes before that epoch's evaluation, which draws random numbers too."""
        args, position = self.trainer.args, self.steps.tracker.position
        closed = resumption.saved.epoch_closed if resumption.saved.ours else args.save_strategy != "steps"
        due = args.eval_strategy == "epoch" and args.eval_delay <= position.epoch and resumption.skips_data
        if due and not closed and position.epoch and position.is_start:
            user_call(compat.evaluate_and_rank, self.trainer, trainers)
            self._step_plan.has_stopped_early = self.trainer.control.should_training_stop

    def _go_to_saved_place(self, resumption: Resumption) -> None:
        tracker, data = self.steps.tracker, self._data
        loader = data.loader
        if tracker.position.is_start:
            if loader.workers and loader.base.persistent_workers and tracker.position.epoch:
                loaded, sampler = capture_random(), data.sampler_now()
                iter(loader.base)  # starting them draws a seed, which only the first epoch of a run does
                loaded.restore()
                data.rewind_sampler(sampler)
            data.note_epoch_order()
            return
        data.epoch_order = resumption.saved.epoch_order
        forward = data.read_ahead.forward = FastForward(loader, resumption.saved, tracker.position, resumption.rereads)
        self.train_patches.on_undo(forward.cancel)
        self._rest = self._rest_of_epoch(forward)
        self._step_plan.resumed_epoch = tracker.position.epoch

    def _rest_of_epoch(self, forward: FastForward) -> Iterator[Any]:
        empty = True
        for batch in forward.batches():
            empty = False
            yield batch
        if empty:  # a stream had ended just at the checkpoint, and the loop would take an empty epoch for the end
            self.steps.tracker.start_epoch()
            self._data.note_epoch_order()
            self._set_epoch()
            yield from self._data.loader.outer

    def _fetch(self, call: Call, iterator: Any, count: int) -> Any:
        if self._step_plan.has_stopped_early:  # the loop asks whether to stop only after a step
            trainers_log = logging.getLogger("transformers.trainer")
            trainers_log.addFilter(_is_not_about_an_empty_epoch)
            self.train_patches.on_undo(lambda: trainers_log.removeFilter(_is_not_about_an_empty_epoch))
            return [], None
        if self._epoch_is_new:
            self._epoch_is_new = False
            self._set_epoch()
        return call(self._rest or iterator, count)

    def _set_epoch(self) -> None:
        loader = self.trainer.callback_handler.train_dataloader
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(self.steps.tracker.position.epoch)


def _folder_of(trainers: compat.TrainerPlan) -> Path:
    return Path(str(trainers.resume_from_checkpoint))


def _is_not_about_an_empty_epoch(record: logging.LogRecord) -> bool:
    return "not to be a single sample" not in str(record.msg)
