"""One train(), evaluate() or predict() of a Trainer, as the engine's `TrainingLoop`."""

import contextlib
import functools
import math
import traceback
import weakref
from collections.abc import Mapping
from dataclasses import replace
from enum import Enum
from typing import Any

import torch
from accelerate.utils import send_to_device
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from observatory.compat import transformers as compat
from observatory.core.findings import Finding
from observatory.core.frames import package_of
from observatory.core.isolation import isolated, logging_faults
from observatory.core.oom import is_oom
from observatory.core.patching import Call, Patches, temporarily
from observatory.core.settings import Settings
from observatory.distributed.strategy import Strategy
from observatory.engine.engine import Engine
from observatory.engine.epoch_tracker import Position
from observatory.engine.order import Stage
from observatory.engine.steps import Steps
from observatory.engine.training_plugin import TrainingPlugin
from observatory.integrations.transformers import facts, members, model_fit
from observatory.integrations.transformers.checkpoints import TrainerCheckpoints
from observatory.integrations.transformers.evaluation import TrainerEvaluation
from observatory.integrations.transformers.hooks import Hooks
from observatory.integrations.transformers.identity import start_run
from observatory.integrations.transformers.late_exit import LateExit, UnseenError
from observatory.integrations.transformers.snapshot import TrainerSnapshot
from observatory.integrations.transformers.targets import CALLBACK_EVENTS, TrainerStage
from observatory.integrations.transformers.user_code import TrainerUserCode, steps_as_stock
from observatory.probes.batches import BatchCounter

_BEFORE_THE_UPDATE = (Stage.STEP_START_CALLBACKS, Stage.MICRO_BATCH_CALLBACKS, Stage.PRE_OPTIMIZER_CALLBACKS)
_OWN_HOOKS = "Following Trainer's calls"
_loops: dict[int, "TrainerLoop"] = {}


class TrainerLoop:
    def __init__(
        self, trainer: Any, kind: str, is_late: bool, plugins: Mapping[type[TrainingPlugin], Settings]
    ) -> None:
        """`is_late` is for a call that was under way when the callback was first heard."""
        self._trainer, self._key, self.is_late = weakref.ref(trainer), id(trainer), is_late
        self.plan: compat.TrainerPlan | None = None  # from the start of training, if the loop is Trainer's own
        self._strategy: Strategy | None = None
        self._is_training = self._is_evaluating = self._fails_trial = False
        self._callbacks: list[object] = []
        self._user_stages: set[Stage] = set()
        self.steps_as_stock = True  # as far as has been seen
        self.epoch_loader: Any = None  # the one of accelerate's that the epoch is read from
        self._patches = Patches(functools.partial(self.report_fault, _OWN_HOOKS))
        self.engine = Engine(self)
        self.hooks = Hooks(self.engine, self._trainer)
        self.user_code, self.checkpoints = TrainerUserCode(self._trainer), TrainerCheckpoints(self._trainer)
        self.evaluation = TrainerEvaluation(self._trainer, is_late and kind != "train")
        self._late_exit = LateExit(kind == "train", self.close, self._is_retried) if is_late else None
        self.run = start_run(trainer, kind, plugins)
        self._finalizer = weakref.finalize(trainer, self.close, UnseenError())
        _loops[self._key] = self
        try:
            self.steps = Steps(self.run, self.engine.emit, lambda: self.model, trainer.state.global_step)
            if is_late and kind != "train":
                self.steps.meter.join_interval(kind, "evaluate")
            self.run.probe(_OWN_HOOKS, self._hook_own_stages)
            self.engine.start({each: own for each, own in plugins.items() if kind == "train" or each.in_evaluation})
        except BaseException as error:  # such as a Ctrl-C. Later calls must not take this one to be under way.
            self.close(error)
            raise

    @staticmethod
    def of(trainer: Any) -> "TrainerLoop | None":
        return _loops.get(id(trainer))

    @staticmethod
    def is_open_for(state: object) -> bool:
        return any(getattr(loop.trainer, "state", None) is state for loop in list(_loops.values()))

    def _hook_own_stages(self) -> None:
        around = self.hooks.around
        on_fault = functools.partial(self.run.probe_failed, "Redirecting a checkpoint")
        around[Stage.SAVE_CHECKPOINT] = functools.partial(isolated, self.checkpoints.around_saving, on_fault)
        around[Stage.BACKWARD] = self._backward
        if late := self._late_exit:
            around |= {stage: functools.partial(late.around, stage) for stage in (*late.stages, Stage.OPTIMIZER_STEP)}
            for stage in late.stages:
                self.hook(stage)

    def _backward(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self.steps.is_sampled:
            self.run.probe("Following the backward pass", self.steps.before_backward)
        return call(*args, **kwargs)

    def _is_retried(self, error: BaseException) -> bool:
        return is_oom(error) and self.trainer.args.auto_find_batch_size

    # What `TrainerEvents` and the wrappers of train() and evaluate() call.

    def start_training(self) -> None:
        trainer = self.trainer
        is_restart, self._is_training = self._is_training and trainer.args.auto_find_batch_size, True
        self.engine.restart_training()
        self.hooks.restart_training()
        self._strategy, self._callbacks, self._user_stages, self.steps_as_stock = None, [], set(), True
        self.plan = plan = compat.plan_of(trainer)
        self.checkpoints.trial = plan and plan.trial
        tracker = facts.epoch_tracker(trainer, trainer.callback_handler.train_dataloader)
        if plan and plan.start:
            tracker.move_to(Position(*plan.start))
        self.steps.start_training(tracker, trainer.state.global_step, is_restart)
        self.follow_changes()
        self.steps.plan(trainer.state.global_step, trainer.state.max_steps)

    def start_step(self) -> None:
        """Unless it has started already."""
        if self.steps.has_started and not self.steps.in_step:
            self.follow_changes()
            self.steps.start_step()

    @property
    def has_more_batches(self) -> bool | None:
        """accelerate's loaders read one batch ahead, so they know. Others do not."""
        return None if self.epoch_loader is None else not self.epoch_loader.end_of_dataloader

    def end_training(self) -> None:
        self.engine.emit("on_train_end")
        self._is_training = False
        if self._fails_trial:  # as on stock: the weights from before it diverged must not win the search
            self.trainer.objective = math.nan

    def evaluate(self, kind: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_evaluating:  # evaluate() calls itself for each of several datasets
            return call(*args, **kwargs)
        self._is_evaluating = True
        try:
            on_fault = functools.partial(self.run.probe_failed, "Timing evaluations")
            with self._late_exit.nested() if self._late_exit else contextlib.nullcontext():
                return isolated(functools.partial(self._timed, kind), on_fault, call, *args, **kwargs)
        finally:
            self._is_evaluating = False

    def _timed(self, kind: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        with self.steps.meter.interval(kind, "evaluate"):
            return call(*args, **kwargs)

    @logging_faults("Ending the run")  # a finished run must reach its save_model()
    def close(self, error: BaseException | None = None) -> None:
        if _loops.get(self._key) is not self:
            return
        if type(error).__name__ == "TrialPruned":  # Optuna's way to stop a trial early
            error = None
        steps = getattr(self, "steps", None)
        try:
            if error is not None and self.trainer is not None:
                del _loops[self._key]  # an emergency checkpoint that fails must not close it again
                self.engine.emit("on_exception", error)
            self._let_go(steps)
        finally:
            self._let_go(steps)  # again, should a Ctrl-C have cut it short
            self.run.close(error, steps.tracker.epochs if steps and steps.has_started else None)

    @logging_faults("Ending the run")  # its record is completed all the same
    def _let_go(self, steps: Steps | None) -> None:
        _loops.pop(self._key, None)
        self._finalizer.detach()
        self.engine.close()
        self.hooks.close()
        self._patches.undo()
        self.plan = self._strategy = self.epoch_loader = None
        self._callbacks = []
        if steps:
            steps.close()

    def follow_changes(self, closely: bool = False) -> None:
        """`closely` also finds handlers that were set on a callback, and code that was patched into the step."""
        trainer = self.trainer
        if self.hooks.follow_optimizer(self.strategy):
            self.engine.change_optimizer()
            self.steps.sample_closely(with_model=True)  # it is often made for new layers
            if self.is_late:
                self.hook(Stage.OPTIMIZER_STEP)
        if closely or trainer.callback_handler.callbacks != self._callbacks:
            self._callbacks = list(trainer.callback_handler.callbacks)
            for stage in _BEFORE_THE_UPDATE:
                if stage not in self._user_stages and members.has_handler(self._callbacks, *CALLBACK_EVENTS[stage]):
                    self._user_stages.add(stage)
                    self.engine.emit("on_user_callback", stage)
        if closely:
            self.steps_as_stock = self.steps_as_stock and steps_as_stock(trainer)

    # The rest of `TrainingLoop`, where each is described.

    def hook(self, stage: Enum) -> None:
        if stage is Stage.STORE_OUTPUTS:
            self.evaluation.hook_containers(functools.partial(self.engine.call, stage), self._patches)
        elif stage is not TrainerStage.CHOOSE_CHECKPOINT:
            self.hooks.hook(stage, self.strategy)

    def report(self, found: Finding) -> None:
        self.run.report(found if found.step else replace(found, step=self.steps.number))

    def report_fault(self, title: str, error: Exception) -> None:
        self.run.turn_off(title, error)

    @property
    def trainer(self) -> Any:
        return self._trainer()

    @property
    def strategy(self) -> Strategy:
        self._strategy = self._strategy or facts.strategy_of(self.trainer)
        return self._strategy

    @property
    def device(self) -> torch.device:
        return self.run.device

    @property
    def model(self) -> Any:
        return self.trainer.model

    @property
    def wrapped_model(self) -> Any:
        return self.trainer.model_wrapped

    @property
    def train_loader(self) -> Any:
        return self.trainer.callback_handler.train_dataloader

    @property
    def is_model_parallel(self) -> bool:
        return bool(self.trainer.is_model_parallel)

    @property
    def optimizer(self) -> Any:
        return self.trainer.optimizer

    @property
    def torch_optimizer(self) -> Any:
        return facts.torch_optimizer(self.trainer)

    @property
    def applying_optimizer(self) -> Any:
        return self.hooks.applying_optimizer

    @property
    def step_owner(self) -> str | None:
        own = f'optim="{facts.optimizer_name(self.trainer.args)}"' if self.updates_in_backward else None
        return self.strategy.step_owner or own

    @property
    def updates_in_backward(self) -> bool:
        return facts.updates_in_backward(self.trainer.args)

    @property
    def uses_autocast(self) -> bool:
        return bool(self.trainer.args.bf16 or self.trainer.args.fp16)

    @property
    def scaler(self) -> Any:
        return self.trainer.accelerator.scaler

    @property
    def is_last_micro_batch(self) -> bool:
        return bool(self.trainer.accelerator.sync_gradients)

    @property
    def global_step(self) -> int:
        return int(self.trainer.state.global_step)

    @property
    def max_steps(self) -> int:
        return int(self.trainer.state.max_steps)

    @property
    def warmup_steps(self) -> int:
        return int(self.trainer.args.get_warmup_steps(self.max_steps))

    @property
    def shifts_labels(self) -> bool:
        causal = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
        return any(type(module).__name__ in causal for module in self.model.modules())

    def batch_counter(self) -> BatchCounter:
        return BatchCounter.of(self.model, self.trainer.data_collator)

    def snapshot(self, fresh: bool = False) -> TrainerSnapshot | None:
        if fresh:
            self.follow_changes(closely=True)
        return None if self.steps_as_stock else TrainerSnapshot(self.trainer)

    def held_beside_model(self) -> Mapping[str, object]:
        held = vars(self.trainer).copy().items()
        return {f"Trainer.{name}": value for name, value in held if name not in ("model_wrapped", "deepspeed")}

    def training_loss(self, batch: Any) -> Any:
        trainer = self.trainer
        with trainer.compute_loss_context_manager(), temporarily(trainer, log=lambda *args, **kwargs: None):
            inputs = compat.prepare_inputs(trainer, batch)
            return trainer.compute_loss(trainer.model, inputs, num_items_in_batch=self.hooks.label_count)

    def to_host(self, batch: Any) -> Any:
        return send_to_device(batch, "cpu")

    def unscale_gradients(self) -> None:
        self.trainer.accelerator.unscale_gradients()

    def streaming_obstacle(self) -> str | None:
        return model_fit.obstacle(self.trainer, self.model)

    def weights_and_gradients(self) -> int:
        return model_fit.weights_and_gradients(self.trainer, self.model)

    def smaller_batch(self, parts: int) -> str:
        args = self.trainer.args
        if (batch := args.per_device_train_batch_size) == 1:
            return "Shorter rows, bf16=True, or fewer trained parameters, as with LoRA."
        smaller = max(size for size in range(1, max(batch // parts, 1) + 1) if batch % size == 0)
        if self.updates_in_backward:
            return f"per_device_train_batch_size={smaller}."
        accumulation = args.gradient_accumulation_steps * batch // smaller
        return f"per_device_train_batch_size={smaller}, gradient_accumulation_steps={accumulation}."

    def stop(self) -> None:
        self.trainer.control.should_training_stop = True

    def stop_diverged(self) -> str | None:
        trainer = self.trainer
        packages = (package_of(frame) for frame, _ in traceback.walk_stack(None))
        self._fails_trial = trainer.hp_search_backend is not None
        if self._fails_trial or (self.strategy.is_alone and "optuna" in packages):  # a study of the script's own
            way_on = "This trial was stopped, and the search goes on."
        elif trainer.args.load_best_model_at_end and trainer.state.best_metric is not None:
            way_on = "The run was stopped, and Trainer goes on to load the best model."
        else:
            return None
        self.stop()
        return way_on
