"""Where a training run stands. Its loop moves it on, and it tells the plugins."""

from collections.abc import Callable

from torch import nn

from observatory.compat.torch import buffer_table
from observatory.core.events import Plan
from observatory.engine.epoch_tracker import EpochTracker
from observatory.engine.meter import Meter
from observatory.runtime.run import Run
from observatory.snapshots.buffers import BufferBackup
from observatory.snapshots.random_state import RandomState

# What moves slowly, such as memory, is looked at in sampled steps: the first ones, then after this many seconds, or
# after this many steps or a quarter of those so far, whichever is more.
_FIRST_STEPS, _STRIDE, _LONGEST_GAP = 64, 64, 0.5
_MODEL_STRIDE = 8  # steps, between two walks over the model


class Steps:
    tracker: EpochTracker  # from the start of training

    def __init__(self, run: Run, emit: Callable[..., None], model: Callable[[], nn.Module], global_step: int) -> None:
        self._run, self._emit, self._model = run, emit, model
        self.meter = Meter(run, global_step)
        self.has_started = False
        self.is_restart = False  # whether training has started again with a smaller batch, but the same weights
        self.earlier_updates = 0  # before that
        self.in_step = False  # from the start of a step to its update
        self.is_sampled = True  # the step under way
        self.random_at_start: RandomState | None = None  # of that step, if a plugin keeps it
        self._sample_time, self._sample_update = 0.0, 0
        self._buffers: BufferBackup | None = None

    @property
    def number(self) -> int | None:
        """Of the step under way, from 1. Logging, evaluation and saving belong to the step that they follow."""
        return self.meter.step if self.has_started else None

    @property
    def buffers(self) -> BufferBackup:
        """One copy of the model's buffers serves all that may rewind a step."""
        self._buffers = self._buffers or BufferBackup(self._model())
        return self._buffers

    def sample_closely(self, with_model: bool = False) -> None:
        """Makes the rest of this step, and the next, sampled."""
        self.is_sampled, self._sample_time = True, 0.0
        if with_model:
            self._walk_update = 0

    def start_training(self, tracker: EpochTracker, global_step: int, is_restart: bool) -> None:
        self.meter.close_step()
        self.earlier_updates = self.earlier_updates + self.tracker.updates if is_restart else 0
        self.tracker, self.is_restart, self.has_started, self.in_step = tracker, is_restart, True, False
        self._buffers = None
        self._layers: list[object] | None = None
        self.sample_closely(with_model=True)
        self.meter.begin_at(global_step)
        self._emit("on_train_start")

    def plan(self, global_step: int, max_steps: int) -> None:
        """After `start_training`, in which a plugin may have corrected both."""
        self.meter.begin_at(global_step)
        self.announce_plan(global_step, max_steps)

    def announce_plan(self, global_step: int, max_steps: int) -> None:
        self._run.emit(Plan(global_step + 1, max_steps))

    def start_epoch(self) -> None:
        self.tracker.start_epoch()
        self._emit("on_epoch_start")

    def start_step(self) -> None:
        self.meter.open_step()
        self.in_step, now, updates = True, self._run.timeline.progressed, self.tracker.updates
        self.is_sampled = now >= self._sample_time or updates >= self._sample_update
        if self.is_sampled:
            self._sample_time = now + _LONGEST_GAP
            self._sample_update = updates + (max(_STRIDE, updates // 4) if updates >= _FIRST_STEPS else 1)
            if updates >= self._walk_update:
                self._run.probe("Following the model's layers", self._follow_model, updates)
        self._emit("on_step_start", sampled=self.is_sampled)

    def before_backward(self) -> None:
        """In sampled steps."""
        if self.has_started:
            self._emit("on_before_backward")

    def end_step(self, global_step: int) -> None:
        self.in_step = False
        self.tracker.update()
        self.meter.updated(global_step, self.tracker.epochs, self.is_sampled)
        self._emit("on_step_end", sampled=self.is_sampled)

    def end_epoch(self) -> None:
        self.in_step = False
        if self._buffers:  # a fetch that found the data at its end has started the next step too early
            self._buffers.outdate()
        self._emit("on_epoch_end")

    def close(self) -> None:
        self._buffers = None

    def _follow_model(self, updates: int) -> None:
        self._walk_update = updates + (_MODEL_STRIDE if updates else 1)
        layers = list[object]()
        for module in (model := self._model()).modules():
            layers += id(module), type(module), *((name, type(held)) for name, held in buffer_table(module).items())
        if is_new := layers != self._layers:
            self._layers = layers
            self.buffers.follow(model, self.meter.step)
        if is_new or updates == 1:  # a first forward pass often makes buffers and generators
            self._emit("on_model_change")
