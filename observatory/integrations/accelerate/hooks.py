"""The calls of Accelerate that a script's loop is followed through. Those that it makes to torch are followed there."""

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from observatory.core.arguments import recordable
from observatory.core.patching import Call, Patches
from observatory.integrations.torch.script import following, saving, script
from observatory.runtime import ambient

_accelerators: list[weakref.ref[Any]] = []  # that have prepared something
_configs: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # that `init_trackers` was given


def hook(module: Any, patches: Patches) -> None:
    from accelerate import data_loader
    from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper

    accelerator = module.Accelerator
    script.openers.append(_open)
    patches.on_undo(functools.partial(script.openers.remove, _open))
    for name in ("prepare", "prepare_optimizer"):
        patches.wrap_class(accelerator, name, _prepare)
    for name, method in {"backward": "backward", "clip_grad_norm_": "clip"}.items():
        patches.wrap_class(accelerator, name, _bound(following(method, begins=True)))
    for name in ("save_state", "load_state"):
        patches.wrap_class(accelerator, name, functools.partial(_state, name))
    for name in ("end_training", "free_memory"):
        patches.wrap_class(accelerator, name, _end)
    patches.wrap_class(accelerator, "log", _log)
    patches.wrap_class(accelerator, "init_trackers", _init_trackers)
    patches.wrap_class(accelerator, "save_model", saving)
    patches.wrap_class(DeepSpeedOptimizerWrapper, "step", _deepspeed_step)
    for loader in (data_loader.DataLoaderShard, data_loader.DataLoaderDispatcher, data_loader.SkipDataLoader):
        patches.wrap_class(loader, "__iter__", _iterate)


def _open(optimizers: Sequence[Any]) -> Any:
    from observatory.compat.loops import prepared_optimizers
    from observatory.integrations.accelerate.loop import AccelerateLoop
    from observatory.integrations.torch.optimizers import unwrapped

    for accelerator in filter(None, (reference() for reference in reversed(_accelerators))):
        prepared = prepared_optimizers(accelerator)
        if getattr(accelerator, "deepspeed_engine_wrapped", None):  # it has built optimizers of its own
            return AccelerateLoop(accelerator, prepared, _configs.get(accelerator))
        if any(unwrapped(optimizer) in optimizers for optimizer in prepared):
            return AccelerateLoop(accelerator, optimizers, _configs.get(accelerator))
    return None


def _prepare(call: Call, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    _accelerators[:] = [each for each in _accelerators if each() not in (None, accelerator)]
    _accelerators.append(weakref.ref(accelerator))
    script.reconsider()
    is_another_job = any(isinstance(each, torch.optim.Optimizer) for each in args) and not _loop_of(accelerator)
    if is_another_job and hasattr(script.loop, "accelerator") and script.loop.is_listening:  # as a cell that runs again
        script.end()
    return call(accelerator, *args, **kwargs)


def _init_trackers(call: Call, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    config = args[1] if len(args) > 1 else kwargs.get("config")
    _configs[accelerator] = ambient.observing("Recording the arguments", recordable, config)
    script.reconsider()
    return call(accelerator, *args, **kwargs)


def _loop_of(accelerator: Any) -> Any:
    return script.loop if getattr(script.loop, "accelerator", None) is accelerator else None


def _bound(hook: Call) -> Call:
    return lambda call, owner, /, *args, **kwargs: hook(functools.partial(call, owner), *args, **kwargs)


def _state(name: str, call: Call, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    script.expect_training()
    method = name if _loop_of(accelerator) else "saving" if name == "save_state" else None
    bound = functools.partial(call, accelerator)
    return script.follow(method, bound, *args, **kwargs) if method else bound(*args, **kwargs)


def _end(call: Call, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Before the trackers and the process group go."""
    if (loop := _loop_of(accelerator)) and loop.is_listening:
        script.end()
    return call(accelerator, *args, **kwargs)


def _log(call: Call, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    values = args[0] if args else kwargs.get("values")
    return script.follow("log", lambda *_: call(accelerator, *args, **kwargs), values)


def _deepspeed_step(call: Call, optimizer: Any) -> Any:
    return script.follow("deepspeed_step", call, optimizer) if hasattr(script.loop, "accelerator") else call(optimizer)


def _iterate(call: Call, loader: Any) -> Iterator[Any]:
    if torch.is_grad_enabled():
        script.expect_training(loader=loader)
    if (loop := script.loop) is None or not loop.is_listening:
        iterator: Iterator[Any] = call(loader)
        return iterator
    from observatory.integrations.torch.calls import batches_of
    from observatory.integrations.torch.epochs import Epoch

    def start(epoch: Epoch) -> Any:
        return loop.iterate(call, loader) if hasattr(loop, "accelerator") else call(loader)

    epoch = Epoch(loader)
    return batches_of(script.follow("start_epoch", start, epoch), epoch)
