"""A hand-written PyTorch loop, as the engine's `TrainingLoop`. `hooks.py` passes the script's calls to it."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn

from observatory.compat.dispatch import undo_before_compiling
from observatory.compat.torch import CAN_COMPILE_HOOKED_CALL, MODULE_CALL
from observatory.core.batch_config import BatchConfig
from observatory.core.isolation import logging_faults
from observatory.core.oom import is_oom
from observatory.core.patching import Call, Patches
from observatory.distributed.strategy import Strategy
from observatory.engine.engine import Engine
from observatory.engine.epoch_tracker import EpochTracker
from observatory.engine.order import Stage
from observatory.engine.steps import Steps
from observatory.engine.training_plugin import Plugins
from observatory.guards.preemption import SaveOnSignal
from observatory.integrations.torch import arguments, plugins
from observatory.integrations.torch.epochs import Epoch, Epochs
from observatory.integrations.torch.models import Models, find_models, when_dropped
from observatory.integrations.torch.optimizers import parameters_of
from observatory.integrations.torch.progress import Progress
from observatory.integrations.torch.script import TITLE, script
from observatory.integrations.torch.updates import Updates
from observatory.runtime import ambient
from observatory.runtime.identity import RankInfo, open_run, script_name
from observatory.runtime.inbox import failure_of
from observatory.runtime.run import Run


class TorchLoop(Updates):
    """It lasts until the script drops its model, starts another run, or ends."""

    calls_its_models: ClassVar[bool] = True  # else a framework does, and FORWARD gets the whole batch
    own_plugins: ClassVar[Plugins] = (SaveOnSignal,)

    def __init__(self, optimizers: Sequence[Any], models: Sequence[nn.Module] = (), global_step: int = 0) -> None:
        super().__init__()
        self._patches = Patches(self._fail)
        self._plain_patches = Patches()  # whose hooks go through `follow`, which isolates them
        self._patches.on_undo(self._plain_patches.undo)
        if optimizers:
            self._use(optimizers[0])
        weights = [weight for optimizer in optimizers for weight in parameters_of(optimizer)]
        self.models = Models(models or find_models(weights), self.close, self._patches)
        rank_info = self._rank_info()
        self.strategy = self._strategy(rank_info.rank, rank_info.world_size)
        wanted = (*plugins.IN_EVERY_LOOP, *self.own_plugins)
        self.run = run = self._open_run(self._device(weights), rank_info, wanted, optimizers)
        self.engine = Engine(self)
        try:
            self._add(optimizers)
            self.steps = Steps(run, self.engine.emit, lambda: self.model, global_step)
            self.progress = Progress(self.steps, run.timeline, self.optimizers.__len__, global_step)
            self.epochs = Epochs(self.engine, self.progress, lambda: self.models.are_training, self._batch_config)
            run.lasts_until_exit, run.end_by_owner, run.evaluating = True, self.close, self._beside_the_steps
            # A script saves in its own way, so we cannot.
            settings = replace(run.settings, disable=run.settings.disable | {"last-checkpoint"})
            self.engine.start(dict.fromkeys(wanted, settings))
            self.steps.start_training(EpochTracker(self._batch_config(None), None), global_step, is_restart=False)
            self.engine.change_optimizer()
            if self.calls_its_models:
                self._hook_models()
        except BaseException as error:
            self.close(error)
            raise

    def _open_run(self, device: torch.device, rank_info: RankInfo, wanted: Plugins, optimizers: Sequence[Any]) -> Run:
        checks = {plugin.checks: plugin.title for plugin in wanted if plugin.checks}
        opener = functools.partial(open_run, "train", script_name(), ambient.settings(), device, rank_info)
        return ambient.begin(functools.partial(opener, checks=checks, arguments=lambda: self._arguments(optimizers)))

    def _hook_models(self) -> None:
        for root in self.models.roots:
            self._plain_patches.hook(root, MODULE_CALL, self._around_model)
        if not CAN_COMPILE_HOOKED_CALL:
            undo_before_compiling(self._plain_patches)

    def _around_model(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            return call(*args, **kwargs)
        return self.follow(self.forward, call, *args, **kwargs)

    # What differs in a subclass.

    def _rank_info(self) -> RankInfo:
        launched = RankInfo.from_launcher()
        if dist.is_available() and dist.is_initialized():
            local = launched.local_rank if launched.world_size > 1 else dist.get_rank()  # else as mp.spawn starts them
            return RankInfo(dist.get_rank(), local, dist.get_world_size())
        return launched

    def _strategy(self, rank: int, world_size: int) -> Strategy:
        return self.models.strategy(rank, world_size)

    def _device(self, weights: Sequence[torch.Tensor]) -> torch.device:
        return next((weight.device for weight in weights if not weight.is_cpu), torch.device("cpu"))

    def _batch_config(self, loader: Any) -> BatchConfig:
        return BatchConfig(getattr(loader, "batch_size", None) or 1, 1, self.strategy.world_size)

    def _arguments(self, optimizers: Sequence[Any]) -> dict[str, Any]:
        loader = script.opening_loader if self.models.are_training else None
        batch = (
            {"batch_size": self._batch_config(loader).batch}
            if getattr(loader, "batch_sampler", None) is not None
            else {}
        )
        model = arguments.of_model(self.model)
        return model | arguments.of_optimizers(optimizers) | batch

    def _other_collectives(self) -> list[tuple[object, str]]:
        return []

    # The script's calls.

    def start_epoch(self, call: Call, epoch: Epoch) -> Any:
        """`call` makes the iterator. Starting its workers is time spent waiting for data."""
        self.epochs.begin(epoch)
        return self.during("evaluate" if epoch.is_evaluation else "data", call, epoch)

    def fetch(self, call: Call, iterator: Any, epoch: Epoch) -> list[Any]:
        self.is_busy, self._error = True, None
        try:
            return self.epochs.fetch(epoch, lambda iterator, count: (call(iterator, epoch), None), iterator)
        finally:
            self.is_busy = False

    def end_epoch(self, call: Call, epoch: Epoch, is_exhausted: bool) -> None:
        self.epochs.end(epoch, is_exhausted)

    def forward(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        progress, timeline = self.progress, self.run.timeline
        if progress.is_evaluating:
            return call(*args, **kwargs)
        if torch.is_grad_enabled():
            progress.start_step()
        elif timeline.phase == "other":
            progress.bound_timeline()
            return timeline.during("evaluate", call, *args, **kwargs)
        return self.engine.call(Stage.FORWARD, call, *args, **kwargs)

    def backward(self, call: Call, /, loss: Any, *args: Any, **kwargs: Any) -> Any:
        self.epochs.note_backward()
        if self.progress.is_evaluating:  # as for guidance
            return call(loss, *args, **kwargs)
        self.progress.has_trained = self.is_certain = True
        self.progress.start_step()
        if self.steps.is_sampled:
            self.steps.before_backward()
        return self.stage(Stage.BACKWARD, call, loss, *args, **kwargs)

    def saving(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not self.progress.has_trained:
            return call(*args, **kwargs)
        is_checked = self.progress.has_saved  # a script may go on to write a file for each row
        with self.progress.saving():
            if is_checked:
                return self.during("save", call, *args, **kwargs)
            return self.stage(Stage.SAVE_CHECKPOINT, functools.partial(call, *args, **kwargs))

    def log(self, call: Call, values: object) -> Any:
        self.progress.end_step()
        if isinstance(values, Mapping):
            self.steps.meter.log(values, self.steps.in_step)
        return self.during("log", self.engine.call, Stage.LOG, call)

    @contextlib.contextmanager
    def _beside_the_steps(self) -> Iterator[None]:
        """A pipeline that is called between two steps validates. Within a step it is a part of the forward pass."""
        is_between = self.is_listening and self.progress.has_trained and self.run.timeline.phase == "other"
        with self.progress.evaluating() if is_between else contextlib.nullcontext():
            yield

    def resume_at(self, global_step: int) -> None:
        self.is_certain = True
        self.progress.resume_at(global_step)

    def adopt(self, optimizers: Sequence[Any], weights: Iterable[torch.Tensor]) -> bool:
        """False if these optimizers begin another run: this one's are gone, and so is its work on those weights."""
        if not self.is_own_thread and self.thread.is_alive() and self.is_certain:
            self.cannot_guard("another thread trains too")
            return True
        own = set(self.model.parameters())
        if not self.is_certain or (own and not self.optimizers and own.isdisjoint(weights)):
            return False
        self.thread = threading.current_thread()
        self._add(optimizers)
        return True

    # The end.

    def _add(self, optimizers: Iterable[Any]) -> None:
        for optimizer in optimizers:
            if optimizer not in self.optimizers:
                self.optimizers.add(optimizer)
                when_dropped(optimizer, self._optimizer_dropped, self._patches)

    def _optimizer_dropped(self) -> None:
        if not self.is_open or list(self.optimizers):
            return
        if not self.models.roots:  # bare tensors
            self._forget_updates()
        elif self.models.are_kept_alive and not script.has_new_optimizer:
            self.close()

    def _fail(self, error: Exception) -> None:
        if is_oom(error):
            raise error
        if self.is_open:
            found = replace(failure_of(TITLE, error), action="Nothing more is measured or guarded in this run.")
            found.evidence["also_off"] = [plugin.title for plugin in self.engine.plugins]
            self.report(found)
            self.is_certain = True  # so that the record stays
            self._let_go()

    @logging_faults("Ending the run")
    def close(self, error: BaseException | None = None, is_final: bool = False) -> None:
        """An error that the script has caught counts if training did not go on after it.

        `is_final` where nothing of the script's can still do anything about an error.
        """
        if not self.run.is_open:
            return
        self.run.end_by_owner = None
        error = error or (self._error and self._error.rebuilt())
        try:
            if self.is_open and self.steps.has_started:
                self.is_busy = True
                self.progress.end_step()
                self.steps.meter.step = self._failed_step if self._error else self.global_step
                if error is None:
                    self.engine.emit("on_train_end")
                elif is_final or self.strategy.is_alone:  # else the ranks may yet go on together
                    self.engine.emit("on_exception", error)
        finally:
            epochs = self.steps.tracker.epochs if self.is_open and self.steps.has_started else None
            self._let_go()
            if error is None and not (self.is_certain or is_final):
                ambient.discard(self.run)
            else:
                self.run.close(error, epochs)

    def _let_go(self) -> None:
        if self.is_open:
            self.is_open, self.run.evaluating = False, contextlib.nullcontext
            self.run.timeline.expects_progress = False
            self.engine.close()
            self._patches.undo()
            self.steps.close()
            self.models, self.scaler = Models((), self.close, self._patches), None
            self._forget_updates()
            self.strategy = Strategy(self.strategy.rank, self.strategy.world_size)
            self._error = None

    # The rest of `TrainingLoop`. `ScriptFacts` has what needs no state.

    def hook(self, stage: Enum) -> None:
        if stage is Stage.COLLECTIVE and self._first_time(stage):
            for owner, name in (*self.strategy.collectives(), *self._other_collectives()):
                self._patches.hook(owner, name, self._collective)

    def _collective(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        return self.engine.call(Stage.COLLECTIVE, call, *args, **kwargs)

    def report_fault(self, title: str, error: Exception) -> None:
        self.run.turn_off(title, error)

    @property
    def device(self) -> torch.device:
        return self.run.device

    @property
    def model(self) -> nn.Module:
        return self.models.model

    @property
    def wrapped_model(self) -> nn.Module:
        return self.models.wrapped

    @property
    def train_loader(self) -> Any:
        return self.epochs.current and self.epochs.current.loader()

    @property
    def global_step(self) -> int:
        return self.progress.global_step
