"""Patches each of Trainer's targets once, and passes its calls to the engine in the form that its stage has."""

import functools
import threading
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch.optim import Optimizer

from observatory.compat.accelerate import SCALED_STEP
from observatory.core import signatures
from observatory.core.patching import Call, Patches, without_hooks
from observatory.distributed.strategy import Strategy
from observatory.engine.engine import Engine
from observatory.engine.order import Stage
from observatory.integrations.transformers import facts
from observatory.integrations.transformers.targets import (
    CALLBACK_EVENTS,
    FOURTH_ARGUMENT,
    Target,
    TrainerStage,
    targets_of,
)

_OF_TORCH_OPTIMIZER = (Stage.APPLY_UPDATE, Stage.OPTIMIZER_STATE_DICT, Stage.OPTIMIZER_LOAD_STATE_DICT)
_OF_STRATEGY = (Stage.UPDATE_IN_BACKWARD, Stage.COLLECTIVE)
_OF_ACCELERATOR = (Stage.BACKWARD, Stage.CLIP, Stage.COLLECTIVE, TrainerStage.WRAP_MODEL)
_WITHOUT_ARGUMENTS = (
    Stage.OPTIMIZER_STEP,
    Stage.LOG,
    Stage.SAVE_CHECKPOINT,
    Stage.LOAD_OPTIMIZER,
    Stage.LOAD_BEST_MODEL,
)
_PLAIN_SAVING = (None, Optimizer.state_dict, AcceleratedOptimizer.state_dict)


class Hooks:
    """A stage is hooked when a plugin first wraps it."""

    def __init__(self, engine: Engine, trainer: Callable[[], Any]) -> None:
        self._call, self._trainer, self._thread = engine.call, trainer, threading.get_ident()
        self._hooked: dict[Enum, Patches] = {}
        self._saving_wrappers = Patches()
        self._optimizers: tuple[Any, Any] = None, None  # the Trainer's, and what accelerate's wrapper holds
        self._stepping: Any = None  # whose method APPLY_UPDATE is
        self.applying_optimizer: Any = None
        self.label_count: Any = None  # `num_items_in_batch`, of the micro-batch under way
        self.around: dict[Enum, Call] = {}  # the loop's own wrappers, which lie outside the plugins'

    def hook(self, stage: Enum, strategy: Strategy) -> None:
        if stage in self._hooked:
            return
        targets, around = self._targets(stage, strategy), self._route(stage)
        if outer := self.around.get(stage):
            around = functools.partial(_nested, outer, around)
        fitted = [signatures.by_position(owner, name, around, reads) for owner, name, reads in targets]
        patches = self._hooked[stage] = Patches()
        for target, each in zip(targets, fitted, strict=True):
            patches.hook(target.owner, target.name, each)

    def unhook(self, *stages: Enum) -> None:
        for stage in stages:
            self._hooked.pop(stage, Patches()).undo()

    def restart_training(self) -> None:
        """The wrappers and the optimizer may be new."""
        self.unhook(*_OF_STRATEGY)
        self._optimizers, self._stepping = (None, None), None

    def close(self) -> None:
        self.unhook(*reversed(self._hooked))
        self._saving_wrappers.undo()
        self.restart_training()
        self.applying_optimizer, self.label_count, self.around = None, None, {}

    def follow_accelerator(self, strategy: Strategy) -> None:
        for stage in [stage for stage in _OF_ACCELERATOR if stage in self._hooked]:
            self.unhook(stage)
            self.hook(stage, strategy)

    def follow_optimizer(self, strategy: Strategy) -> bool:
        """Returns whether there is a new one: the Trainer's, or that inside accelerate's wrapper."""
        trainer = self._trainer()
        outer = trainer.optimizer
        inner = outer.optimizer if isinstance(outer, AcceleratedOptimizer) else None
        if outer is self._optimizers[0] and inner is self._optimizers[1]:
            return False
        self._optimizers = outer, inner
        self.unhook(Stage.OPTIMIZER_STEP)
        if self._stepping is None or not facts.leads_to(outer, self._stepping):
            self.unhook(*_OF_TORCH_OPTIMIZER)
            self.applying_optimizer = facts.torch_optimizer(trainer)
            self._stepping = outer if inner and trainer.accelerator.scaler is not None else self.applying_optimizer
        self._saving_wrappers.undo()
        for wrapper in filter(_may_save_our_hooks, self._optimizers):
            if wrapper is self.applying_optimizer:
                self.hook(Stage.OPTIMIZER_STATE_DICT, strategy)
            else:
                self._saving_wrappers.hook(wrapper, "state_dict", _without_hooks)
        return True

    def _targets(self, stage: Enum, strategy: Strategy) -> list[Target]:
        match stage:
            case Stage.OPTIMIZER_STEP:  # on accelerate's wrapper, since a script may replace what is inside it
                return [Target(self._trainer().optimizer, "step")]
            case Stage.APPLY_UPDATE:
                return [Target(self._stepping, "step" if self._stepping is self.applying_optimizer else SCALED_STEP)]
            case Stage.OPTIMIZER_STATE_DICT:
                return [Target(self.applying_optimizer, "state_dict")]
            case Stage.OPTIMIZER_LOAD_STATE_DICT:
                return [Target(self.applying_optimizer, "load_state_dict", ("state_dict",))]
        return targets_of(stage, self._trainer(), strategy)

    def _route(self, stage: Enum) -> Call:
        own: dict[Enum, Call] = {
            Stage.FETCH: self._fetch,
            Stage.MOVE_BATCH: self._move_batch,
            Stage.MICRO_BATCH: self._micro_batch,
            Stage.CLIP: self._clip,
            Stage.EVAL_BATCH: self._eval_batch,
            Stage.OPTIMIZER_STATE_DICT: self._state_dict,
        }
        if stage in own:
            return own[stage]
        if stage in CALLBACK_EVENTS:
            return functools.partial(self._numbers if stage in FOURTH_ARGUMENT else self._callbacks, stage)
        return functools.partial(self._without_arguments if stage in _WITHOUT_ARGUMENTS else self._call, stage)

    def _without_arguments(self, stage: Enum, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(stage, functools.partial(call, *args, **kwargs))

    def _callbacks(self, stage: Enum, call: Call, args: Any, state: Any, control: Any, /, *more: Any, **kw: Any) -> Any:
        """A plugin may leave them out."""
        if (result := self._call(stage, functools.partial(call, args, state, control, *more, **kw))) is not None:
            return result
        control.should_save &= stage is not Stage.SAVE_CALLBACKS  # as that event itself would have seen to
        return control

    def _numbers(self, stage: Enum, call: Call, args: Any, state: Any, control: Any, /, *more: Any, **kw: Any) -> Any:
        return self._call(stage, functools.partial(call, args, state, control), *more, **kw)

    def _fetch(self, call: Call, iterator: Any, count: int, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(Stage.FETCH, lambda iterator, count: call(iterator, count, *args, **kwargs), iterator, count)

    def _move_batch(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """That function is shared with the Trainers of other threads."""
        is_ours = threading.get_ident() == self._thread
        return self._call(Stage.MOVE_BATCH, call, *args, **kwargs) if is_ours else call(*args, **kwargs)

    def _micro_batch(self, call: Call, model: Any, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.label_count = args[0] if args else kwargs.get("num_items_in_batch")
        return self._call(Stage.MICRO_BATCH, lambda batch: call(model, batch, *args, **kwargs), inputs)

    def _clip(self, call: Call, parameters: Any, /, *args: Any, **kwargs: Any) -> Any:
        listed = list(parameters) if isinstance(parameters, Iterator) else parameters  # for a second try
        return self._call(Stage.CLIP, call, listed, *args, **kwargs)

    def _eval_batch(self, call: Call, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(Stage.EVAL_BATCH, functools.partial(call, model), *args, **kwargs)

    def _state_dict(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        return _without_hooks(self._call, Stage.OPTIMIZER_STATE_DICT, call, *args, **kwargs)


def _nested(outer: Call, inner: Call, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    return outer(functools.partial(inner, call), *args, **kwargs)


def _may_save_our_hooks(optimizer: object) -> bool:
    """Many a wrapper gives its `__dict__` as its state. One that shares it with what it wraps cannot be hooked."""
    own = getattr(optimizer, "__dict__", {})
    shares_attributes = any(getattr(held, "__dict__", None) is own for held in own.values())
    return getattr(type(optimizer), "state_dict", None) not in _PLAIN_SAVING and not shares_attributes


def _without_hooks(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    state = call(*args, **kwargs)
    return without_hooks(state) if type(state) is dict else state
