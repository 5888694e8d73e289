"""One train(), evaluate() or predict(): its run, its parts, and the events they share."""

import threading
import weakref
from typing import TYPE_CHECKING, Any, TypeVar

from observatory.core.events import Plan
from observatory.core.oom import is_oom
from observatory.core.patching import Call, Patches
from observatory.engine.progress import DataProgress
from observatory.integrations.transformers import adapter
from observatory.integrations.transformers.accounting.loader import Loader
from observatory.integrations.transformers.changes import Changes
from observatory.integrations.transformers.identity import start_run
from observatory.integrations.transformers.members import pass_over_members, run_settings, wanted_parts
from observatory.integrations.transformers.meter import Meter
from observatory.integrations.transformers.part import Part, WeakTrainer
from observatory.integrations.transformers.roster import Roster
from observatory.memory.remedies import gc_schedule
from observatory.snapshots.buffers import BufferBackup

if TYPE_CHECKING:
    from observatory.integrations.transformers.memory.window import Window

P = TypeVar("P", bound=Part)
_sessions: dict[int, "Session"] = {}
# What the loop calls. A session that began late can hear of an exception only as it passes through one of these.
_LOOP_CALLS = ("get_batch_samples", "training_step", "_maybe_log_save_evaluate")
# What moves slowly, such as memory, is looked at in sampled steps: the first ones, then after this long, or after
# this many steps or a quarter of those so far, whichever is more.
_FIRST_STEPS, _STRIDE, _LONGEST_GAP = 64, 64, 0.5


class UnseenError(Exception):
    """Stands for whatever ended a call that was joined late, if it passed through none of our hooks."""


class Session:
    ledger: DataProgress
    trainer: Any = WeakTrainer()

    def __init__(self, trainer: Any, kind: str, late: bool) -> None:
        self.reference, self._key = weakref.ref(trainer), id(trainer)
        if not late:
            self.trainer = trainer
        self._thread = threading.get_ident()
        self.kind, self.late = kind, late
        self.loop: adapter.Loop | None = None
        self.began = 0  # more than once under auto_find_batch_size, or where a subclass trains in stages
        self.is_restart = False  # with a smaller batch
        self._is_in_loop = False
        self.earlier_updates = 0
        self.window: Window | None = None  # lent where a step can be replayed
        self.in_step = False  # from the boundary to the update
        self.is_sampled = True  # the step under way
        self._sample_at, self._sample_step = 0.0, 0
        self._depth = 0  # of hooked calls
        self._evaluating = False
        self._buffers: BufferBackup | None = None
        self._patches = Patches()
        self.run = start_run(trainer, kind, run_settings(trainer))
        self._finalizer = weakref.finalize(trainer, self.close, UnseenError())
        self._roster = roster = Roster(self.run.turn_off)
        self._tell, self.guarded = roster.tell, roster.guarded
        self.stop_telling, self.tell_at_every_step = roster.stop_telling, roster.tell_at_every_step
        self.changes = Changes(self, roster)
        _sessions[self._key] = self
        try:
            self._open(trainer)
        except BaseException as error:  # such as a Ctrl-C. Later calls must not take this one to be under way.
            self.close(error)
            raise

    def _open(self, trainer: Any) -> None:
        kind = self.kind
        self.meter, self._timeline = Meter(self.run, trainer.state.global_step), self.run.timeline
        wanted = sorted(wanted_parts(trainer).items(), key=lambda item: item[0].depth)
        self._roster.parts = {part: part(self, own) for part, own in wanted if kind == "train" or part.in_evaluation}
        if self.late and kind != "train":
            self.meter.join_interval(kind, "evaluate")
        self._tell("attach")
        self.run.probe("Following Trainer's events", self._attach)

    @staticmethod
    def of(trainer: Any) -> "Session | None":
        return _sessions.get(id(trainer))

    @staticmethod
    def is_open_for(state: object) -> bool:
        return any(getattr(session.trainer, "state", None) is state for session in list(_sessions.values()))

    @property
    def step(self) -> int | None:
        """The step under way, from 1. Logging, evaluation and saving belong to the step they follow."""
        return self.meter.step if self.began else None

    @property
    def buffers(self) -> BufferBackup:
        self._buffers = self._buffers or BufferBackup(self.trainer.model)
        return self._buffers

    def is_on_this_thread(self) -> bool:
        """For hooks on what all Trainers of a process share."""
        return threading.get_ident() == self._thread

    def missed_batch(self) -> dict[str, Any]:
        """An evaluation that is joined late is first heard after a batch. These are the variables of its loop."""
        late = self.late and self.kind != "train"
        return adapter.running_methods(self.trainer).get("evaluation_loop", {}) if late else {}

    def part(self, kind: type[P]) -> P | None:
        return self._roster.parts.get(kind)  # type: ignore[return-value]

    def sample_closely(self) -> None:
        """Makes the rest of this step, and the next, sampled."""
        self.is_sampled, self._sample_at = True, 0.0

    def before_backward(self) -> None:
        self._tell("before_backward")

    def prepare(self) -> None:
        self._tell("prepare")

    def choose_checkpoint(self, asked: Any) -> Any:
        for part in list(self._roster.parts.values()):
            chosen = self.guarded(part, part.choose_checkpoint, asked)
            asked = asked if chosen is None else chosen
        return asked

    def begin(self) -> None:
        self.run.probe("Following Trainer's loop", self._begin)

    def _begin(self) -> None:
        self.is_restart = self._is_in_loop and self.trainer.args.auto_find_batch_size
        self._is_in_loop, self._buffers = True, None
        if self.began:
            self.meter.close_step()
            self.earlier_updates = self.earlier_updates + self.ledger.updates if self.is_restart else 0
        self.changes.leave()
        self._roster.begin_again()
        trainer = self.trainer
        self.loop = adapter.loop_of(trainer)
        self.ledger = self.ledger_for(trainer.callback_handler.train_dataloader)
        if self.loop and self.loop.position:
            self.ledger.move_to(self.loop.position)
        self.began += 1
        self.sample_closely()
        self.in_step = False
        self.meter.begin_at(trainer.state.global_step)
        self._tell("begin")
        self.changes.begin()
        self.meter.begin_at(trainer.state.global_step)
        if self.loop is None:  # it may fetch its batches by other means
            self._patches.wrap(trainer.callback_handler, "on_step_begin", self._after_boundary, takes=3)
            self._patches.wrap(trainer, "training_step", self._after_boundary)
        if self.late:
            self._patches.wrap(trainer.optimizer, "step", self._closing_on_error)
            self._patches.wrap(trainer.accelerator, "clip_grad_norm_", self._closing_on_error)
        self.run.emit(Plan(trainer.state.global_step + 1, trainer.state.max_steps))

    def ledger_for(self, loader: Any) -> DataProgress:
        shape = adapter.shape_of(self.trainer, loader)
        return DataProgress(shape, adapter.length(loader), Loader(loader).rows_in_pass(shape.world))

    def evaluate(self, kind: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._evaluating:  # evaluate() calls itself for each of several datasets
            return call(*args, **kwargs)
        self._evaluating = True
        self._depth += 1
        try:
            with self.meter.interval(kind, "evaluate"), gc_schedule.automatic():
                return call(*args, **kwargs)
        finally:
            self._depth -= 1
            self._evaluating = False

    def close(self, error: BaseException | None = None) -> None:
        if _sessions.get(self._key) is not self:
            return
        if adapter.is_pruning(error):
            error = None
        try:
            self._patches.undo()
            if error is not None and self.trainer is not None:
                self._tell("fail", True, error)
            self._let_go()
        finally:
            self._let_go()  # again, should a Ctrl-C have cut it short
            self.run.close(error, self.ledger.epochs if self.began else None)

    def _let_go(self) -> None:
        _sessions.pop(self._key, None)
        self._finalizer.detach()
        self._patches.undo()
        self.changes.leave()
        self._roster.dismiss()
        self.loop = self._buffers = None
        vars(self).pop("trainer", None)

    def _attach(self) -> None:
        trainer, handler = self.trainer, self.trainer.callback_handler
        if self.kind == "train":
            for event in ("train_begin", "epoch_begin", "step_end", "epoch_end", "train_end"):
                self._patches.wrap(handler, f"on_{event}", getattr(self, f"_on_{event}"), takes=3)
            pass_over_members(trainer, self._patches)
        elif self.late:
            self._patches.wrap(handler, f"on_{self.kind}", self._on_late_evaluation_end)
        if self.late:
            for name in _LOOP_CALLS if self.kind == "train" else ("prediction_step",):
                self._patches.wrap(trainer, name, self._closing_on_error)
            for event in [name for name in dir(handler) if name.startswith("on_")]:
                self._patches.wrap(handler, event, self._closing_on_error)

    def _closing_on_error(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            return call(*args, **kwargs)
        except BaseException as error:
            if self._depth == 1 and not (is_oom(error) and self.trainer.args.auto_find_batch_size):
                self.close(error)
            raise
        finally:
            self._depth -= 1

    def _on_train_begin(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self.begin()
        return call(*args, **kwargs)

    def _on_epoch_begin(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        control = call(*args, **kwargs)
        self._tell("begin_pass")
        return control

    def _after_boundary(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self.boundary()
        return call(*args, **kwargs)

    def boundary(self) -> None:
        """The next step begins, unless it has already."""
        if self.in_step or not self.began:
            return
        self.meter.open_step()
        self.changes.follow()
        self.in_step = True
        self.is_sampled = self._timeline.progressed >= self._sample_at or self.ledger.updates >= self._sample_step
        if self.is_sampled:
            self._sample_at, updates = self._timeline.progressed + _LONGEST_GAP, self.ledger.updates
            self._sample_step = updates + (max(_STRIDE, updates // 4) if updates >= _FIRST_STEPS else 1)
            self.run.probe("Following the model's layers", self.changes.look_closely)
        if window := self.window:
            try:
                window.begin()
            except Exception as error:
                self._roster.blame(window.recovery, error)
        if self.is_sampled or self._roster.hears_routine_steps:
            self._tell("boundary", self.is_sampled)

    def _on_step_end(self, call: Call, args: Any, state: Any, control: Any, *more: Any, **kwargs: Any) -> Any:
        if self.began:
            self.in_step, ledger = False, self.ledger
            ledger.update()
            self.meter.updated(state.global_step, ledger.epochs, self.is_sampled)
            if ledger.epoch != state.epoch or ledger.pass_is_over:
                self._tell("recount")
            if self.is_sampled or self._roster.hears_routine_steps:
                self._tell("step_end", self.is_sampled)
        return call(args, state, control, *more, **kwargs) if more or kwargs else call(args, state, control)  # quicker

    def _on_epoch_end(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self.in_step = False
        if self._buffers:  # a fetch that found the data at its end has begun the next step too early
            self._buffers.outdate()
        self._tell("end_pass")
        return call(*args, **kwargs)

    def _on_train_end(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._tell("finish")
        self._is_in_loop = False
        control = call(*args, **kwargs)
        if self.late:
            self.close()
        return control

    def _on_late_evaluation_end(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        control = call(*args, **kwargs)
        self.close()
        return control
