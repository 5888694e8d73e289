"""Puts a `TrainerLoop` around train(), evaluate() and predict().

Trainer has no event before a resume is decided, and none after an exception. So its instance is given a subclass that
wraps those three calls. An attribute on the instance would not do: holding the Trainer strongly it makes a cycle, and
holding it weakly it lets `Trainer(...).train()` lose its Trainer before the call.
"""

import abc
import contextlib
import functools
import inspect
import logging
import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Generic, Protocol, cast

from transformers import Trainer

from observatory.compat import transformers as compat
from observatory.core.isolation import logging_faults
from observatory.core.patching import Call, without_hooks
from observatory.core.settings import Settings
from observatory.core.signals import reraise_if_signalled
from observatory.core.text import describe
from observatory.engine.training_plugin import TrainingPlugin
from observatory.integrations.transformers.late_exit import UnseenError
from observatory.integrations.transformers.loop import TrainerLoop
from observatory.integrations.transformers.plugins import wanted_by
from observatory.integrations.transformers.targets import TrainerStage

logger = logging.getLogger("observatory")
_set_class = vars(object)["__class__"].__set__
_CALLS = ("train", "evaluate", "predict")
_RESUME = "resume_from_checkpoint"
_left_out: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # Trainers whose user has been told


def before_run(plugins: Iterable[type[TrainingPlugin]], settings: Settings) -> None:
    for plugin in plugins:
        try:
            plugin.before_run(settings)
        except Exception as error:
            reraise_if_signalled(error)
            logger.warning("Observatory: %s failed: %s", plugin.title, describe(error))


@logging_faults("Finding the Trainer")
def adopt(state: object) -> None:
    if (trainer := compat.find_trainer(state)) is not None:
        observe(trainer)


@logging_faults("Joining train()")
def join_training(state: object) -> None:
    """For a callback that was added after construction, and is first heard now."""
    trainer = compat.find_trainer(state)
    if trainer is None:
        logger.warning("Observatory: no Trainer is calling this callback, so it does nothing.")
    elif TrainerLoop.of(trainer) is None:
        observe(trainer)
        if loop := _open(trainer, "train", late=True):
            try:
                loop.run.probe("Following Trainer's loop", loop.start_training)
            except BaseException as error:
                loop.close(error)
                raise


def join_evaluation(state: object) -> None:
    if not TrainerLoop.is_open_for(state):
        _join_evaluation(state)


@logging_faults("Joining an evaluation")
def _join_evaluation(state: object) -> None:
    if (trainer := compat.find_trainer(state)) is None:
        return
    running = compat.running_methods(trainer)
    if TrainerLoop.of(trainer) is None and (kind := next((k for k in ("evaluate", "predict") if k in running), None)):
        observe(trainer)
        _open(trainer, kind, late=True)


def warn_if_left_out(state: object) -> None:
    """A callback that is added after training has begun cannot know what the loop has done so far."""
    if not TrainerLoop.is_open_for(state):
        _warn_if_training(state)


@logging_faults("Finding the Trainer")
def _warn_if_training(state: object) -> None:
    if (trainer := compat.find_trainer(state)) is None or id(trainer) in _left_out:
        return
    if compat.TRAINING_LOOP in compat.running_methods(trainer):
        _left_out[id(trainer)] = trainer
        logger.warning("Observatory was added in mid-run, and this train() runs without it. Add it before the call.")


def _open(trainer: Any, kind: str, late: bool = False) -> TrainerLoop | None:
    try:
        return TrainerLoop(trainer, kind, late, plugins) if (plugins := wanted_by(trainer)) else None
    except Exception as error:
        reraise_if_signalled(error)
        _left_out[id(trainer)] = trainer
        logger.warning("Observatory could not start, and this call runs without it: %s", describe(error))
        return None


def observe(trainer: Any) -> None:
    if hasattr(type(trainer), "_observatory_base"):
        return
    try:
        _set_class(trainer, _observed_class(trainer.__class__))
    except Exception as error:
        reraise_if_signalled(error)
        logger.warning("Observatory cannot subclass this Trainer, and joins each call late: %s", describe(error))


@functools.lru_cache(maxsize=32)
def _observed_class(base: type) -> type:
    """The wrappers come first in its MRO, then `base`, and only then the class itself.

    So `super(type(self), self)` in a method of `base` goes on to the parents of `base`, as it does on stock.
    """
    alike = {"_observatory_base": base, "__module__": base.__module__, "__qualname__": base.__qualname__}
    alike["__doc__"] = base.__doc__
    methods: dict[str, object] = {
        "__class__": property(lambda self: base, _change_class),
        "__reduce_ex__": lambda self, protocol: _reduced(self, base, protocol),
    }
    methods |= {kind: _wrapped(base, kind) for kind in _CALLS if _is_method(base, kind)}
    wrappers = _quiet_subclass(type(base), base, alike | methods)

    def mro(kind: type) -> list[type]:
        return [wrappers, base, kind, *base.__mro__[1:]] if kind.__bases__ == (wrappers,) else type.mro(kind)

    # To the script, type(trainer) stands for `base`: reads, writes and subclasses all go there.
    forwarded = {name: property(lambda kind, name=name: getattr(base, name)) for name in ("__dict__", *_CALLS)}  # type: ignore[misc]
    metaclass: Any = type(type(base).__name__, (type(base),), {"mro": mro, **forwarded})
    observed = _quiet_subclass(metaclass, wrappers, alike)

    def subclass(_: type, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any) -> type:
        bases = tuple(base if each is observed else each for each in bases)
        return cast(type, types.prepare_class(name, bases)[0](name, bases, namespace, **options))

    metaclass.__new__ = subclass
    metaclass.__setattr__ = lambda _, name, value: setattr(base, name, value)
    metaclass.__delattr__ = lambda _, name: delattr(base, name)
    metaclass.__subclasscheck__ = lambda _, other: base in other.__mro__
    metaclass.__instancecheck__ = lambda _, other: isinstance(other, base)
    return observed


def _change_class(trainer: Any, kind: type) -> None:
    _set_class(trainer, kind)
    observe(trainer)


def _quiet_subclass(metaclass: Any, base: type, namespace: Mapping[str, object]) -> type:
    """It is no class of the user's, so their metaclass and their __init_subclass__ must not hear of it."""
    make = abc.ABCMeta.__new__ if isinstance(base, abc.ABCMeta) else type.__new__
    if any("__init_subclass__" in vars(kind) for kind in base.__mro__ if kind not in (object, Generic, Protocol)):
        subclass: type = make(metaclass, base.__name__, (Trainer,), dict(namespace))
        with contextlib.suppress(TypeError):  # it is laid out otherwise
            subclass.__bases__ = (base,)
            return subclass
    return cast(type, make(metaclass, base.__name__, (base,), dict(namespace)))


def _is_method(base: type, name: str) -> bool:
    return callable(getattr(base, name)) and not isinstance(inspect.getattr_static(base, name), staticmethod)


def _reduced(trainer: Any, base: Any, protocol: int) -> tuple[Any, ...]:
    """Our hooks are left out, since those of a shallow copy would call the methods of the original."""
    _, _, state, *rest = base.__reduce_ex__(trainer, max(protocol, 2))
    return _blank, (base,), without_hooks(state) if type(state) is dict else state, *rest


def _blank(base: type) -> object:
    return object.__new__(_observed_class(base))


def _wrapped(base: type, kind: str) -> Call:
    @functools.wraps(getattr(base, kind))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(getattr(base, kind), self)
        loop = TrainerLoop.of(self)
        if loop and loop.is_late and kind == "train":
            loop.close(UnseenError())
        elif loop:
            return call(*args, **kwargs) if kind == "train" else loop.evaluate(kind, call, *args, **kwargs)
        if (loop := _open(self, kind)) is None:
            return call(*args, **kwargs)
        try:
            if kind == "train":
                loop.engine.emit("on_before_train")
            if kind != "train":
                result = loop.evaluate(kind, call, *args, **kwargs)
            elif _RESUME in kwargs:
                result = call(*args, **kwargs | {_RESUME: _chosen(loop, kwargs[_RESUME])})
            elif args and _takes_checkpoint_first(base):
                result = call(_chosen(loop, args[0]), *args[1:], **kwargs)
            else:
                result = call(*args, **kwargs)
            loop.close()
        except BaseException as error:
            loop.close(error)
            raise
        return result

    return method


def _chosen(loop: TrainerLoop, checkpoint: Any) -> Any:
    return loop.engine.call(TrainerStage.CHOOSE_CHECKPOINT, lambda chosen: chosen, checkpoint)


def _takes_checkpoint_first(base: Any) -> bool:
    first = list(inspect.signature(base.train).parameters.values())[1]
    return first.name == _RESUME or first.kind is first.VAR_POSITIONAL
